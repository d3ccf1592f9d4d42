"""Cases that time steps, with the card to themselves. A missed target is reported, and is not a failure.

Each runs the steps of the real command in its own process, on weights that are drawn on the card. That spares it the
loading and the export, and lets it be profiled.
"""

import itertools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import PreTrainedModel

from app.batching.sampler import Step, all_steps
from app.model.build import PendingModel, shaped
from app.model.kernels.candidates import is_installed
from app.parallel.mesh import Mesh
from app.planning.decision import plan_execution
from app.planning.devices import find_device
from app.training.build import engine_for
from app.training.checks import check_start
from app.training.job import Job
from app.training.optimizer import Updater
from benchmarks import baseline
from benchmarks.flops import needed_flops
from benchmarks.gpu.bench import Bench, Report
from benchmarks.jobs import make_job
from benchmarks.models import random_model
from benchmarks.runs import LR
from benchmarks.workloads import GPU_WORKLOADS, Workload

LOSS_TOLERANCE = 0.05
_RUN_STEPS = 1000  # the length of the run that the planner chooses for
_KERNELS_LISTED, _BASELINE_STEPS = 8, 2


@dataclass(frozen=True)
class Timing:
    """A model and a workload, with the target for an H100 and the samples in one of the baseline's padded batches."""

    model: str
    workload: Workload
    batch: int
    mfu_target: float | None = None
    rate_target: int | None = None
    lora_rank: int | None = None

    def spanloom(self, bench: Bench, overrides: Sequence[str] = ()) -> Report:
        job, steps = self._prepare(bench, overrides)
        bench.wait_for_card()
        device = find_device(job.config.given.train, ranks_per_node=1)
        job = replace(job, execution=plan_execution(job, device, job.config.batches, _RUN_STEPS))
        mesh, config, spec = Mesh(bench.device), job.config, job.config.model
        weights = random_model(bench.shape(self.model), mesh.device).state_dict()
        pending = PendingModel(job.model.new_model(), weights.items())
        engine = engine_for(shaped(pending, spec, job.tokens, mesh.device), job, mesh, job.data.pad_id)
        weights.clear()
        check_start(engine, job.data)
        updater = Updater(engine.model, config.optimizer, engine.routes.optimizer, engine.parallel)
        _reset_peak()
        clock, losses, computed = baseline.Clock(), [], []

        def take(work: Any) -> None:
            results = engine.backward(work)
            updater.step(LR, results["grad_norm"])
            losses.append(results["loss"])
            computed.append(results["computed_tokens"])

        clock.on_train_begin()
        for work in engine.prefetched(steps):
            take(work)
            clock.on_step_end()
        figures = self._figures(bench, job, steps, clock.seconds, losses)
        execution = engine.execution
        figures |= {"computed_tokens_per_second": _median_rate(computed[: len(steps)], clock.seconds)}
        figures |= {"chosen": execution.overrides(), "routes": dict(execution.routes), "problems": execution.problems}
        figures["kernels"] = _costliest_kernels(lambda: take(work))
        lines = [f"{_summary(figures)} {self._verdict(bench, figures)}".strip(), " ".join(figures["chosen"])]
        lines += [" ".join(f"{part}={route}" for part, route in execution.routes.items()), *execution.problems]
        lines += [f"{milliseconds:8.1f} ms  {name[:100]}" for name, milliseconds in figures["kernels"]]
        return Report("\n".join(lines), figures)

    def baseline(self, bench: Bench, beside: str) -> Report:
        """Time TRL or a plain loop on the same tokens and weights, and compare with the case `beside`."""
        job, steps = self._prepare(bench, ())
        steps = steps[: _BASELINE_STEPS + 1]
        liger = bench.trl and is_installed("liger_kernel") and torch.cuda.device_count() > 0
        spec = {"model": str(bench.folder), "folder": str(bench.folder), "lr": LR, "bf16": True, "liger": liger}
        spec |= {"batch": self.batch, "recompute": False}
        samples = [[{"input_ids": ids, "labels": labels} for ids, labels in _pairs(step)] for step in steps]
        train = baseline.with_trl if bench.trl else baseline.with_plain_loop
        bench.wait_for_card()
        torch.backends.cuda.enable_cudnn_sdp(False)  # as in Spanloom: it would make a plan for each new shape
        model, clock = self._for_baseline(random_model(bench.shape(self.model), bench.device)), baseline.Clock()
        _reset_peak()
        losses = train(model, samples, spec, clock)
        figures = self._figures(bench, job, steps, clock.seconds, losses)
        name = "TRL with Liger" if liger else "TRL" if bench.trl else "A plain transformers loop"
        text = f"{name}: {_summary(figures)}"
        if (ours := bench.figures_of(beside)) is not None:
            gap = abs(ours["losses"][0] - losses[0])
            assert gap <= LOSS_TOLERANCE, f"The first losses differ: {ours['losses']} against {losses}"
            figures["ratio"] = ours["tokens_per_second"] / figures["tokens_per_second"]
            text += f"\nSpanloom is {figures['ratio']:.2f} times as fast, and the first losses agree to {gap:.0e}."
        return Report(text, figures | {"trainer": name})

    def _prepare(self, bench: Bench, overrides: Sequence[str]) -> tuple[Job, list[Step]]:
        """The first step is a warm-up."""
        settings = [f"lora.rank={self.lora_rank or 'null'}", *overrides, *bench.overrides]
        job = make_job(bench.folder, bench.shape(self.model), bench.sized(self.workload), settings, bench.steps + 1)
        return job, list(itertools.islice(all_steps(job.data.train, job.config.batches), bench.steps + 1))

    def _for_baseline(self, model: PreTrainedModel) -> Any:
        if self.lora_rank is None:
            return model.float()
        import peft

        settings = peft.LoraConfig(r=self.lora_rank, target_modules="all-linear", task_type="CAUSAL_LM")
        return peft.get_peft_model(model, settings)

    def _figures(
        self, bench: Bench, job: Job, steps: list[Step], seconds: list[float], losses: list[float]
    ) -> dict[str, Any]:
        config = job.model.config
        flops = [needed_flops(config, _pairs(step), frozen=self.lora_rank is not None) for step in steps]
        tokens = [int(step.corpus.lengths[list(step.samples)].sum()) for step in steps]
        return {
            "tokens_per_second": _median_rate(tokens, seconds),
            "mfu": _median_rate(flops, seconds) / bench.peak_flops,
            "peak_gib": torch.cuda.max_memory_allocated() / 2**30 if torch.cuda.is_available() else None,
            "losses": list(losses),
        }

    def _verdict(self, bench: Bench, figures: dict[str, Any]) -> str:
        if bench.rehearsal:
            return "A rehearsal says nothing about the target."
        if self.rate_target is not None:
            met, target = figures["tokens_per_second"] > self.rate_target, f"{self.rate_target:,} tokens/s"
        elif self.mfu_target is not None:
            met, target = figures["mfu"] >= self.mfu_target, f"{self.mfu_target:.0%} MFU"
        else:
            return ""
        return f"That {'meets' if met else 'MISSES'} the target for an H100, {target}."


TIMINGS = {
    "rows": Timing("Qwen3-1.7B", GPU_WORKLOADS["rows"], batch=1, mfu_target=0.5),
    "agent": Timing("Qwen3-1.7B", GPU_WORKLOADS["agent"], batch=1, mfu_target=0.38),
    "chat": Timing("Qwen3-1.7B", GPU_WORKLOADS["chat"], batch=16, mfu_target=0.3),
    "chat-64": Timing("Qwen3-1.7B", GPU_WORKLOADS["chat-64"], batch=16),
    # NeMo Automodel publishes this rate for one H100.
    "lora-8b": Timing(
        "Llama-3-8B", replace(GPU_WORKLOADS["rows"], records=4), batch=1, rate_target=12_473, lora_rank=16
    ),
}


def _pairs(step: Step) -> list[tuple[list[int], list[int]]]:
    return [(sample.input_ids.tolist(), sample.labels.tolist()) for sample in map(step.corpus.sample, step.samples)]


def _median_rate(amounts: Sequence[float], seconds: Sequence[float]) -> float:
    """Leave out the warm-up step."""
    return statistics.median(amount / own for amount, own in zip(amounts[1:], seconds[1:], strict=True))


def _reset_peak() -> None:
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def _costliest_kernels(step: Callable[[], None]) -> list[tuple[str, float]]:
    """Return their names and milliseconds in one more step. A rehearsal lists the CPU's operators."""
    on_gpu = torch.cuda.is_available()
    activity = torch.profiler.ProfilerActivity.CUDA if on_gpu else torch.profiler.ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity]) as profile:
        step()
        if on_gpu:
            torch.cuda.synchronize()
    times = {
        e.key: (e.self_device_time_total if on_gpu else e.self_cpu_time_total) / 1e3 for e in profile.key_averages()
    }
    return sorted(times.items(), key=lambda item: -item[1])[:_KERNELS_LISTED]


def _summary(figures: dict[str, Any]) -> str:
    peak = "" if figures["peak_gib"] is None else f", with a peak of {figures['peak_gib']:.1f} GiB"
    return f"{figures['tokens_per_second']:,.0f} tokens/s and {figures['mfu']:.1%} MFU{peak}."
