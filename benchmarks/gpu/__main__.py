"""python -m benchmarks.gpu: check and benchmark the CUDA path. It needs no network."""

import argparse
import functools
import os
import sys
import tempfile
import time
from pathlib import Path

import torch

from app.launch.cluster import use_expandable_segments
from app.model.kernels.candidates import is_installed
from benchmarks.flops import H100_FLOPS
from benchmarks.gpu import budgets, commands, engine
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.runner import CUT_SHORT, FAILED, Case, Limits, run_cases
from benchmarks.gpu.speed import TIMINGS

_MINUTES, _LONG_MINUTES = 8, 60


def _described(case: Case, description: str) -> Case:
    case.__doc__ = description
    return case


def _timed(name: str, workload: str, *overrides: str) -> dict[str, Case]:
    timing = TIMINGS[workload]
    description = f"Time {timing.model} on the workload {workload}, with {' '.join(overrides) or 'the defaults'}."
    return {name: _described(functools.partial(timing.spanloom, overrides=overrides), description)}


def _baseline(workload: str) -> dict[str, Case]:
    case = functools.partial(TIMINGS[workload].baseline, beside=workload)
    return {f"{workload}-baseline": _described(case, f"Time TRL, with Liger where it is installed, beside {workload}.")}


# The slowest checks start first. The timed cases take the card in this order, so the most informative come first.
CASES: dict[str, Case] = {
    "gradients": commands.gradients,
    "gradients-cp": commands.gradients_under_cp,
    "compile": commands.compiled,
    "defaults": commands.defaults,
    "fsdp": engine.fsdp,
    "nccl": engine.nccl,
    "resume": commands.resume,
    "experts": commands.experts,
    "dpo": commands.dpo,
    "images": commands.images,
    "generation": commands.generation,
    **_timed("rows", "rows"),
    **_timed("agent", "agent"),
    **_timed("chat", "chat"),
    **_timed("lora-8b", "lora-8b"),
    **_timed("rows-compiled", "rows", "train.compile=true"),
    **_baseline("rows"),
    **_baseline("chat"),
    **_baseline("lora-8b"),
    **_baseline("agent"),
}
LONG_CASES: dict[str, Case] = {
    "two-gpus": commands.two_gpus,
    "objectives": commands.objectives,
    "expert-adapters": budgets.expert_adapters,
    "adam-8bit": budgets.adam_8bit,
    **_timed("chat-64", "chat-64"),
    **_baseline("chat-64"),
    **_timed("chat-compiled", "chat", "train.compile=true"),
    **_timed("agent-compiled", "agent", "train.compile=true"),
    **_timed("agent-tree-mask", "agent", "routes.attention=flex"),
    **_timed("rows-flash2", "rows", "routes.attention=flash2"),
    **_timed("rows-plain", "rows", "train.kernels=false"),
    "out-of-memory": commands.out_of_memory,
    "qlora-4k": budgets.qlora_short,
    "qlora-78k": budgets.qlora_long,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--long", action="store_true", help=f"run every case, for up to {_LONG_MINUTES} minutes")
    parser.add_argument("--only", nargs="+", choices=CASES | LONG_CASES, metavar="CASE")
    parser.add_argument("--list", action="store_true", help="describe the cases")
    parser.add_argument(
        "--results", type=Path, help="a file to append the results to; by default a new one in outputs/"
    )
    parser.add_argument("--minutes", type=float, help=f"after which all is ended; by default {_MINUTES}")
    parser.add_argument("--limit", type=float, default=200, help="seconds after which a case is ended as failed")
    parser.add_argument("--jobs", type=int, default=max((os.cpu_count() or 1) * 3 // 4, 1), help="cases side by side")
    parser.add_argument("--steps", type=int, default=3, help="timed steps")
    parser.add_argument("--peak-flops", type=float, default=H100_FLOPS)
    parser.add_argument("--plain", action="store_true", help="compare with the plain loop even if TRL is installed")
    parser.add_argument("--rehearse", action="store_true", help="with tiny models and data, which also runs on a CPU")
    parser.add_argument("overrides", nargs="*", help="for every training command, such as train.compile=false")
    return parser.parse_intermixed_args()


def main() -> None:
    options, every = parse_arguments(), CASES | LONG_CASES
    cases = {name: every[name] for name in options.only or (every if options.long else CASES)}
    if options.list:
        for name, case in cases.items():
            print(f"{name:18}{str(case.__doc__).splitlines()[0]}")
        return
    if not (torch.cuda.device_count() or options.rehearse):
        sys.exit("There is no GPU. To try the script itself, add --rehearse.")
    use_expandable_segments(os.environ)
    os.environ.setdefault("OMP_NUM_THREADS", "2" if torch.cuda.device_count() else "1")
    results = options.results or Path("outputs", f"gpu-check-{time.strftime('%Y-%m-%d-%H-%M-%S')}.jsonl")
    results.parent.mkdir(parents=True, exist_ok=True)
    print(f"Each result is appended to {results}", flush=True)
    minutes = options.minutes or (_LONG_MINUTES if options.long or options.rehearse else _MINUTES)
    trl = not options.plain and is_installed("trl")
    with tempfile.TemporaryDirectory() as folder:
        settings = options.rehearse, options.steps, options.peak_flops, trl, tuple(options.overrides)
        outcomes = run_cases(
            cases, Bench(Path(folder), results, *settings), Limits(options.jobs, options.limit, 60 * minutes)
        )
    if unfinished := [name for name in cases if outcomes[name] in (FAILED, CUT_SHORT)]:
        sys.exit(
            f"\n{len(unfinished)} of {len(cases)} cases failed or were cut short. To run them again, add "
            f"--only {' '.join(unfinished)}"
        )


if __name__ == "__main__":
    main()
