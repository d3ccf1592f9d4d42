"""Cases for large models on small budgets: QLoRA's peak memory, adapters on experts, and expert parallelism."""

from dataclasses import replace

import torch

from benchmarks.budgets import BUDGETS, Budget
from benchmarks.gpu.bench import Bench, Skipped, require_package
from benchmarks.gpu.commands import agree
from benchmarks.workloads import GPU_WORKLOADS, Workload

_CONTEXT_GIB = 1  # which torch's count leaves out
_REHEARSAL_TOKENS = 256


def qlora_short(bench: Bench) -> str:
    """An NF4 adapter on a Qwen3-8B shape at 4,096 tokens, within 10 GiB."""
    return _peak_within(bench, BUDGETS["8b-4k"])


def qlora_long(bench: Bench) -> str:
    """The same at 78,000 tokens, within 24 GB."""
    return _peak_within(bench, BUDGETS["8b-78k"])


def expert_adapters(bench: Bench) -> str:
    """Adapters on experts: in bf16 against fp32 and, with two GPUs, under EP."""
    settings = [*bench.settings("small-moe", GPU_WORKLOADS["chat"], 3), "lora.rank=4", "lora.experts=true"]
    one = bench.train(*settings, "parallel.dp=1")
    said = agree(one, bench.train(*settings, "parallel.dp=1", "train.precision=fp32"))
    if torch.cuda.device_count() == 1:
        return f"{said} EP needs two GPUs."
    return (
        f"{said}\nEP 2: {agree(bench.train(*settings, 'parallel.dp=2', 'parallel.shard=true', 'parallel.ep=2'), one)}"
    )


def adam_8bit(bench: Bench) -> str:
    """8-bit Adam against fp32 Adam."""
    require_package("torchao")
    settings = [*bench.settings("small", GPU_WORKLOADS["chat"], 3), "parallel.dp=1"]
    return agree(bench.train(*settings, "optimizer=adamw8bit"), bench.train(*settings))


def _peak_within(bench: Bench, budget: Budget) -> str:
    require_package("bitsandbytes")
    if bench.rehearsal:
        budget = replace(budget, tokens=_REHEARSAL_TOKENS)
    settings = bench.settings(budget.model, Workload(1, budget.record, budget.tokens), 2)
    bench.wait_for_card()
    run = bench.train(*settings, *budget.settings(), "parallel.dp=1", "lora.merge=false", "train.show_answers=0")
    if "peak_gpu_bytes" not in run.steps[-1]:
        raise Skipped("The command ran, but only a GPU has a peak to measure.")
    peak = run.steps[-1]["peak_gpu_bytes"] / 2**30 + _CONTEXT_GIB
    said = f"{run.line('Chose')}\nThe peak is {peak:.1f} GiB, with {_CONTEXT_GIB} for the CUDA context."
    assert peak <= budget.gib, said
    return said
