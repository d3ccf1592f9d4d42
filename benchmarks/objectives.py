"""python -m benchmarks.objectives: distillation, KTO and a reward model beside TRL, on the CPU and at the same loss."""

import argparse
import sys
import tempfile
from pathlib import Path

from app.launch.launcher import CPU_ALLOCATOR
from benchmarks.models import save_reward_model, save_student
from benchmarks.runs import SMOLLM2, Trial, loss_gap
from benchmarks.speed import LOSS_TOLERANCE, print_table
from benchmarks.workloads import OBJECTIVE_WORKLOADS, dataset_settings


def largest_micro_batch(trial: Trial, steps: int, batch: int) -> int:
    """Return the most tokens, with padding, in one of TRL's micro-batches of `batch` records."""
    samples = batch * (2 if trial.workload.paired else 1)
    return samples * max(len(sample["input_ids"]) for step in trial.steps[:steps] for sample in step)


def compare(trial: Trial, steps: int) -> float:
    """Print an objective's table, and return the largest gap between Spanloom's losses and TRL's."""
    is_kto = trial.workload.objective == "kto"
    batch = 2 if is_kto else 1  # KTOTrainer refuses micro-batches of one
    allocator = CPU_ALLOCATOR if trial.bf16 else None
    same_loss = trial.baseline(steps, batch, environment=allocator)
    theirs = {"TRL, fastest": same_loss}
    if is_kto:  # TRL takes the KL baseline over a micro-batch, so only this run has Spanloom's loss
        same_loss = trial.baseline(1, trial.workload.records, environment=allocator)
        theirs["TRL, a step as one micro-batch"] = same_loss
    tokens = largest_micro_batch(trial, steps, batch)
    ours = {
        "Spanloom": trial.spanloom(steps),
        f"Spanloom, with TRL's {tokens:,} tokens a micro-batch": trial.spanloom(steps, f"collator.max_tokens={tokens}"),
    }
    print_table(trial, theirs | ours, same_loss)
    return max(loss_gap(result, same_loss) for result in ours.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, help="a folder with the public files; without it, look-alikes are generated"
    )
    parser.add_argument("--only", nargs="+", choices=OBJECTIVE_WORKLOADS, default=list(OBJECTIVE_WORKLOADS))
    parser.add_argument("--precision", choices=LOSS_TOLERANCE, default="fp32")
    parser.add_argument("--steps", type=int, default=2, help="timed steps")
    parser.add_argument("--model", default=SMOLLM2, help="for distillation, the teacher")
    options = parser.parse_args()
    data = options.data and options.data.absolute()
    tolerance = LOSS_TOLERANCE[options.precision]

    disagreeing = []
    for name in options.only:
        workload = OBJECTIVE_WORKLOADS[name]
        print(
            f"\n{name} in {options.precision}: {workload.file if data else 'generated look-alike data'}\n", flush=True
        )
        with tempfile.TemporaryDirectory() as folder:
            save = {"distill": save_student, "reward": save_reward_model}.get(name)
            model = save(Path(folder, "model"), options.model) if save else options.model
            teacher = options.model if name == "distill" else None
            dataset = dataset_settings(workload, options.steps, Path(folder), data, None)
            trial = Trial(Path(folder), model, workload, dataset, options.precision == "bf16", teacher)
            if compare(trial, options.steps) > tolerance:
                disagreeing.append(name)
    if disagreeing:
        sys.exit(f"The loss curves differ by more than {tolerance}: {', '.join(disagreeing)}.")


if __name__ == "__main__":
    main()
