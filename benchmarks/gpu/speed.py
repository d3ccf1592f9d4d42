"""Cases that time steps. A missed target is reported, and is not a failure."""

import statistics
from dataclasses import replace

from benchmarks.gpu.bench import Bench
from benchmarks.runs import Result, Trial, loss_gap
from benchmarks.workloads import GPU_WORKLOADS, Workload, dataset_settings

MFU_TARGET = 0.45
NEMO_LORA_RATE = 12_473  # tokens/s that NeMo Automodel publishes for Llama 3 8B on one H100
LOSS_TOLERANCE = 0.05
# These runs are too short for Spanloom to choose compiling, as it does for a long one.
_AS_A_LONG_RUN = "train.compile=true"
_FOUR_ROWS = replace(GPU_WORKLOADS["rows"], records=4)


def mfu(bench: Bench) -> str:
    """MFU of a Qwen3-1.7B shape on 4,096-token rows, compiled."""
    trial = _trial(bench, "Qwen3-1.7B", GPU_WORKLOADS["rows"])
    result = trial.spanloom(bench.steps, _AS_A_LONG_RUN, *bench.overrides)
    found = _mfu(bench, trial, result)
    verdict = _verdict(bench, found >= MFU_TARGET, f"{MFU_TARGET:.0%}")
    return f"{_summary(trial, result)} MFU is {found:.1%}. {verdict}"


def lora_8b(bench: Bench) -> str:
    """A rank-16 adapter on a Llama-3-8B shape and 4,096-token rows, compiled. It writes 16 GB."""
    trial = _trial(bench, "Llama-3-8B", _FOUR_ROWS)
    result = trial.spanloom(bench.steps, "lora.rank=16", "lora.merge=false", _AS_A_LONG_RUN, *bench.overrides)
    found = _mfu(bench, trial, result) * 2 / 3  # frozen weights have no gradients
    verdict = _verdict(bench, _rate(trial, result) > NEMO_LORA_RATE, f"{NEMO_LORA_RATE:,} tokens/s")
    return f"{_summary(trial, result)} MFU is {found:.1%}. {verdict}"


def baseline_chat(bench: Bench) -> str:
    """Beside the baseline: a Qwen3-0.6B shape on short chats."""
    return _compare(bench, "Qwen3-0.6B", GPU_WORKLOADS["chat-64"], batch=32)


def baseline_agent(bench: Bench) -> str:
    """Beside the baseline: a Qwen3-0.6B shape on agent trajectories."""
    return _compare(bench, "Qwen3-0.6B", replace(GPU_WORKLOADS["agent"], records=4), batch=2)


def baseline_rows(bench: Bench) -> str:
    """Beside the baseline: a Qwen3-1.7B shape on 4,096-token rows."""
    return _compare(bench, "Qwen3-1.7B", _FOUR_ROWS, batch=1)  # two rows would need over 80 GiB


def _compare(bench: Bench, model: str, workload: Workload, batch: int) -> str:
    """Neither side compiles. `batch` is the samples in one of the baseline's padded batches."""
    trial = _trial(bench, model, workload)
    ours, theirs = trial.spanloom(bench.steps, *bench.overrides), trial.baseline(bench.steps, batch, trl=bench.trl)
    gap = loss_gap(ours, theirs)
    assert gap <= LOSS_TOLERANCE, f"The losses differ: {ours.losses} against {theirs.losses}"
    return (
        f"Spanloom: {_summary(trial, ours)} MFU is {_mfu(bench, trial, ours):.1%}.\n"
        f"{'TRL' if bench.trl else 'A plain transformers loop'}: {_summary(trial, theirs)}\n"
        f"The ratio is {_rate(trial, ours) / _rate(trial, theirs):.2f}, and the losses agree to {gap:.0e}."
    )


def _trial(bench: Bench, model: str, workload: Workload) -> Trial:
    workload = bench.sized(workload)
    dataset = dataset_settings(workload, bench.steps, bench.folder, None, None, tiny_warm_up=False)
    (bench.folder / "trial").mkdir()
    return Trial(bench.folder / "trial", bench.model(model), workload, dataset, bf16=True)


def _rate(trial: Trial, result: Result) -> float:
    return statistics.median(trial.tokens(step) / seconds for step, seconds in enumerate(result.seconds))


def _mfu(bench: Bench, trial: Trial, result: Result) -> float:
    rates = (trial.needed_flops(step) / seconds for step, seconds in enumerate(result.seconds))
    return statistics.median(rates) / bench.peak_flops


def _summary(trial: Trial, result: Result) -> str:
    return f"{_rate(trial, result):,.0f} tokens/s, with a peak of {result.peak_bytes / 2**30:.1f} GiB."


def _verdict(bench: Bench, met: bool, target: str) -> str:
    if bench.rehearsal:
        return "A rehearsal says nothing about the target."
    return f"That {'meets' if met else 'MISSES'} the target for an H100, {target}."
