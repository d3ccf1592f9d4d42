"""python -m benchmarks.distill_head: distillation's peak memory in the head alone, as the number of targets grows."""

import argparse

import torch
from torch import Tensor

from app.model.heads import ChunkedHead
from app.model.kernels.matmul import product
from app.objectives.distill import Distill
from app.objectives.forward_pass import TargetRows
from benchmarks.memory import peak_bytes

HEADS = {"SmolLM2-135M": (49152, 576), "Qwen3-0.6B": (151936, 1024)}
"""Each head has a row for each token, and a column for each hidden dimension. The teacher's has the same shape."""


def head_peak(shape: tuple[int, int], targets: int, divergence: str) -> int:
    """Return the peak bytes of the loss and its gradients, beyond the two models' weights and hidden states."""
    weight, teacher_weight = (torch.randn(shape) / shape[1] ** 0.5 for _ in range(2))
    hidden, teacher_hidden = (torch.randn(targets, shape[1]) for _ in range(2))
    tokens = torch.zeros(targets, dtype=torch.long)
    objective = Distill("teacher", divergence)

    def terms(logits: Tensor, rows: slice) -> Tensor:
        teacher = {"teacher": product(teacher_hidden[rows], teacher_weight)}
        return objective._terms(logits, TargetRows(tokens[rows], torch.ones(len(logits)), {}, teacher))

    def step() -> None:
        ChunkedHead().summed(hidden.requires_grad_(), weight.requires_grad_(), None, terms)[0, 0].backward()

    return peak_bytes(step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=HEADS, default=list(HEADS))
    parser.add_argument("--divergence", choices=["forward", "reverse", "jsd"], default="forward")
    options = parser.parse_args()
    print("| Head | MiB at 1,024 targets | At 8,192 | Growth |\n|---|---|---|---|")
    for name in options.only:
        few, many = (head_peak(HEADS[name], targets, options.divergence) / 2**20 for targets in (1024, 8192))
        print(f"| {name} | {few:,.0f} | {many:,.0f} | {many / few - 1:.1%} |", flush=True)


if __name__ == "__main__":
    main()
