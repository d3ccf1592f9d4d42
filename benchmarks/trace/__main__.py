"""python -m benchmarks.trace: an estimate of a step on an H100, from the kernels that it would launch. Needs no GPU."""

import argparse
import tempfile
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from app.config.execution import Execution
from app.messages import silenced
from app.planning.decision import plan_execution
from app.planning.devices import Device
from app.planning.footprint import Footprint, RankLoad
from app.training.job import Job
from benchmarks.flops import H100_FLOPS, needed_flops
from benchmarks.jobs import make_job
from benchmarks.models import SHAPES
from benchmarks.trace.fusion import tracing_compiler
from benchmarks.trace.prices import Kernel, Kind
from benchmarks.trace.recorder import Recorder
from benchmarks.trace.step import record_step
from benchmarks.workloads import GPU_WORKLOADS

H100 = Device("cuda", 79 * 2**30)
_RUN_STEPS = 1000  # the length of the run that the planner chooses for


@dataclass(frozen=True)
class Estimate:
    """Of one step, from casting the weights to the optimizer's update."""

    execution: Execution
    tokens: int
    """Computed, so a shared prefix counts once."""
    flops: float
    kernels: list[Kernel]
    peak_bytes: int
    dry_run_bytes: float
    """What `train.dry_run` gives for the same step, less its allowance for the CUDA context."""

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    @property
    def mfu(self) -> float:
        return self.flops / self.seconds / H100_FLOPS


def estimate(job: Job) -> Estimate:
    """With the settings that Spanloom chooses for a long run on an 80 GB card."""
    config, corpus, model = job.config, job.data.inspected, job.shape
    chosen = plan_execution(job, H100, config.batches, _RUN_STEPS)
    execution = replace(chosen, cheaper=(), auto_keys=frozenset())  # with no fallback
    footprint, recorder = Footprint(job, "cuda"), Recorder()
    with tracing_compiler(recorder):
        work = record_step(replace(job, execution=execution), recorder)
    samples = [corpus.sample(index) for index in work.step.samples]
    pairs = [(sample.input_ids.tolist(), sample.labels.tolist()) for sample in samples]
    flops = needed_flops(model.config, pairs, frozen=config.model.lora is not None)
    tokens = sum(batch.input_ids.numel() for batches in work.passes for batch in batches)
    memory = footprint.memory(RankLoad.of(work.passes), execution.memory)
    dry_run_bytes = sum(memory.values()) - memory["runtime"]
    return Estimate(execution, tokens, flops, recorder.kernels, recorder.peak_bytes, dry_run_bytes)


def row(title: str, found: Estimate) -> list[str]:
    settings, tokens = found.execution, found.tokens
    chosen = [f"{settings.memory.max_tokens:,} tokens", "compiled" if settings.compile else "eager"]
    if settings.memory.activation_checkpointing:
        layers = settings.memory.recomputed_layers or "all"
        chosen.append(f"{layers} layers recomputed{' but for attention' * settings.memory.keeps_attention}")
    return [
        title,
        ", ".join(chosen),
        f"{tokens:,}",
        f"{len(found.kernels) / tokens:.2f}",
        f"{sum(kernel.bytes for kernel in found.kernels) / tokens / 1e6:.1f}",
        f"{found.peak_bytes / 2**30:.1f} ({found.dry_run_bytes / 2**30:.1f})",
        f"{found.peak_bytes / tokens / 2**20:.1f}",
        f"{1e3 * found.seconds:.0f}",
        f"{tokens / found.seconds:,.0f}",
        f"{found.mfu:.1%}",
    ]


def print_kernels(found: Estimate) -> None:
    groups = defaultdict(list)
    for kernel in found.kernels:
        groups[kernel.name if kernel.kind is Kind.other else kernel.kind.value].append(kernel.seconds)
    for name, seconds in sorted(groups.items(), key=lambda group: -sum(group[1]))[:20]:
        print(f"    {1e3 * sum(seconds):7.1f} ms {len(seconds):6} x {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=[name for name in SHAPES if "num_experts" not in SHAPES[name]])
    parser.add_argument("--only", nargs="+", choices=GPU_WORKLOADS, default=list(GPU_WORKLOADS))
    parser.add_argument("--kernels", action="store_true", help="list the kernels that take the most time")
    parser.add_argument("overrides", nargs="*", help="for app.train, such as train.compile=true")
    parser.set_defaults(model="Qwen3-1.7B")
    options = parser.parse_intermixed_args()
    columns = ["Workload", "Chosen", "Tokens", "Kernels a token", "MB moved a token", "Peak GiB (dry run)"]
    columns += ["Peak MiB a token", "Estimated ms", "Tokens/s", "Estimated MFU"]
    print(f"An estimate for one step of {options.model} on an H100. Nothing here ran on a GPU.\n")
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name in options.only:
        with tempfile.TemporaryDirectory() as folder, silenced():
            job = make_job(Path(folder), SHAPES[options.model], GPU_WORKLOADS[name], options.overrides)
            found = estimate(job)
        print(f"| {' | '.join(row(name, found))} |", flush=True)
        if options.kernels:
            print_kernels(found)


if __name__ == "__main__":
    main()
