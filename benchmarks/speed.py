"""python -m benchmarks.speed: Spanloom beside TRL on the CPU, at its default settings and the same loss."""

import argparse
import itertools
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

from app.config.execution import Routes
from app.launch.launcher import CPU_ALLOCATOR
from app.model.kernels.matmul import has_native_bf16, prefers_onednn, product
from app.model.kernels.switch import using
from benchmarks.models import save_hybrid
from benchmarks.runs import SMOLLM2, Result, Trial, loss_gap
from benchmarks.workloads import WORKLOADS, dataset_settings

LOSS_TOLERANCE = {"fp32": 1e-3, "bf16": 0.05}


def matrix_rate(bf16: bool) -> float:
    """FLOP/s of large products, through the faster of torch's two libraries."""
    left, right = torch.randn(2, 2048, 2048, dtype=torch.bfloat16 if bf16 else torch.float32)
    seconds: dict[object, list[float]] = {torch.mm: [], product: []}
    for _ in range(12):
        for multiply, times in seconds.items():
            start = time.perf_counter()
            with using(Routes(linear="onednn" if prefers_onednn() else "stock")):
                multiply(left, right)
            times.append(time.perf_counter() - start)
    return 2 * 2048**3 / min(map(statistics.median, seconds.values()))


def spread(values: list[float], digits: int) -> str:
    middle = f"{statistics.median(values):.{digits}f}"
    return f"{middle} ({min(values):.{digits}f}-{max(values):.{digits}f})" if len(values) > 1 else middle


def print_table(trial: Trial, results: dict[str, Result], same_loss: Result) -> None:
    """Compare each speed with that of TRL's fastest run, and each loss with that of the run `same_loss`."""
    fastest = results["TRL, fastest"]
    print("| Trainer | Steps | Tokens/s | Speed / TRL's fastest | Peak GiB | Loss gap |\n|---|---|---|---|---|---|")
    for name, result in results.items():
        rates = [trial.tokens(step) / seconds for step, seconds in enumerate(result.seconds)]
        ratios = [theirs / seconds for theirs, seconds in zip(fastest.seconds, result.seconds, strict=False)]
        figures = [len(rates), spread(rates, 0), spread(ratios, 2), f"{result.peak_bytes / 2**30:.1f}"]
        print(f"| {name} | {' | '.join(map(str, figures))} | {loss_gap(result, same_loss):.0e} |", flush=True)


def compare(trial: Trial, steps: int, side_steps: int, compiled: bool) -> float:
    """Print a workload's table. Returns the largest gap between the losses.

    In bf16, TRL has Spanloom's allocator settings. In fp32 it has them only in an explanatory row.
    """
    allocator = CPU_ALLOCATOR if trial.bf16 else None
    results: dict[str, Result] = {"TRL, fastest": trial.baseline(steps, batch=1, environment=allocator)}
    before = matrix_rate(trial.bf16)
    results["Spanloom"] = trial.spanloom(steps)
    rate = (before + matrix_rate(trial.bf16)) / 2
    if compiled:
        results["Spanloom, compiled"] = trial.spanloom(steps, "train.compile=true")
    if side_steps:
        results["Spanloom, no sharing"] = trial.spanloom(side_steps, "collator.share_prefixes=false")
        if not trial.bf16:
            results["TRL, our allocator"] = trial.baseline(side_steps, batch=1, environment=CPU_ALLOCATOR)
        results["TRL, defaults"] = trial.baseline(side_steps, batch=min(trial.workload.records, 8), recompute=True)

    fastest = results["TRL, fastest"]
    print_table(trial, results, fastest)
    for name in {"Spanloom", "Spanloom, compiled"} & set(() if trial.workload.hybrid else results):
        shares = [100 * trial.needed_flops(step) / s / rate for step, s in enumerate(results[name].seconds)]
        print(f"{name}: the needed arithmetic at {spread(shares, 0)}% of {rate / 1e9:.0f} GFLOP/s.", flush=True)
    return max(loss_gap(result, fastest) for result in results.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, help="a folder with the public files; without it, look-alikes are generated"
    )
    parser.add_argument("--templates", type=Path, help="a folder with Qwen's templates; by default DATA/../templates")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    precisions = ["fp32", "bf16"] if has_native_bf16() else ["fp32"]
    parser.add_argument("--precision", nargs="+", choices=LOSS_TOLERANCE, default=precisions)
    parser.add_argument("--steps", type=int, default=5, help="timed steps")
    parser.add_argument("--side-steps", type=int, default=2, help="timed steps of the explanatory rows")
    parser.add_argument("--quick", action="store_true", help="two steps of gsm8k, without the explanatory rows")
    parser.add_argument("--compile", action="store_true", help="add a row for train.compile=true")
    parser.add_argument("--model", default=SMOLLM2)
    options = parser.parse_args()
    if options.quick:
        options.only, options.steps, options.side_steps = ["gsm8k"], 2, 0
    data = options.data and options.data.absolute()
    templates = options.templates or (
        data.parent / "templates" if data and (data.parent / "templates").is_dir() else None
    )

    if not has_native_bf16() and "bf16" not in options.precision:
        print("This processor has no native bf16, so there are no bf16 rows.")
    disagreeing = []
    for name, precision in itertools.product(options.only, options.precision):
        workload = WORKLOADS[name]
        stand_in = ", through a stand-in template" if workload.template and not templates else ""
        source = workload.file + stand_in if data else "generated look-alike data"
        print(f"\n{name} in {precision}: {source}\n", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            dataset = dataset_settings(workload, options.steps, Path(folder), data, templates)
            model = save_hybrid(Path(folder, "hybrid"), options.model) if workload.hybrid else options.model
            trial = Trial(Path(folder), model, workload, dataset, bf16=precision == "bf16")
            gap = compare(trial, options.steps, min(options.side_steps, options.steps), options.compile)
        if gap > LOSS_TOLERANCE[precision]:
            disagreeing.append(f"{name} in {precision}, by more than {LOSS_TOLERANCE[precision]}")
    if disagreeing:
        sys.exit(f"The loss curves differ: {'; '.join(disagreeing)}.")


if __name__ == "__main__":
    main()
