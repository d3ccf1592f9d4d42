"""python -m benchmarks.gpu: check and benchmark the CUDA path, the most informative case first. Needs no network."""

import argparse
import importlib.util
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.flops import H100_FLOPS
from benchmarks.gpu import budgets, commands, engine, speed
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.runner import Case, run_cases

CASES: dict[str, Case] = {
    "defaults": commands.defaults,
    "varlen": engine.varlen,
    "gradients": commands.gradients,
    "mfu": speed.mfu,
    "nccl": engine.nccl,
    "fsdp": engine.fsdp,
    "two-gpus": commands.two_gpus,
    "resume": commands.resume,
    "compile": commands.compiled,
    "experts": commands.experts,
    "dpo": commands.dpo,
    "generation": commands.generation,
    "out-of-memory": commands.out_of_memory,
    "baseline-chat": speed.baseline_chat,
    "baseline-agent": speed.baseline_agent,
    "baseline-rows": speed.baseline_rows,
    "lora-8b": speed.lora_8b,
    "expert-adapters": budgets.expert_adapters,
    "adam-8bit": budgets.adam_8bit,
    "qlora-4k": budgets.qlora_short,
    "qlora-78k": budgets.qlora_long,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), metavar="CASE")
    parser.add_argument("--list", action="store_true", help="describe the cases")
    parser.add_argument("--limit", type=float, default=180, help="seconds after which a case is ended as failed")
    parser.add_argument("--steps", type=int, default=6, help="timed steps")
    parser.add_argument("--peak-flops", type=float, default=H100_FLOPS)
    parser.add_argument("--plain", action="store_true", help="compare with the plain loop even if TRL is installed")
    parser.add_argument("--rehearse", action="store_true", help="with tiny models and data, which also runs on a CPU")
    parser.add_argument("overrides", nargs="*", help="for every training command, such as train.compile=false")
    options = parser.parse_intermixed_args()
    cases = {name: CASES[name] for name in options.only}
    if options.list:
        for name, case in cases.items():
            print(f"{name:16}{str(case.__doc__).splitlines()[0]}")
        return
    if not (torch.cuda.is_available() or options.rehearse):
        sys.exit("There is no GPU. To try the script itself, add --rehearse.")
    trl = not options.plain and importlib.util.find_spec("trl") is not None
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), options.rehearse, options.steps, options.peak_flops, trl, tuple(options.overrides))
        failed = run_cases(cases, bench, options.limit)
    if failed:
        sys.exit(f"\n{len(failed)} of {len(cases)} cases failed. To run them again, add --only {' '.join(failed)}")


if __name__ == "__main__":
    main()
