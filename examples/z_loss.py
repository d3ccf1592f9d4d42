"""Cross-entropy with a z-loss (Chowdhery and others, 2022), which needs the logits. z_loss.yaml selects it."""

import torch
import torch.nn.functional as F

from app.batching.sampler import Step
from app.objectives import ForwardPass, Objective, TargetRows


class ZLoss(Objective):
    """The z-loss is the square of the logits' log-sum-exp. It keeps them from drifting."""

    logit_copies = 4

    def __init__(self, z_weight: float = 1e-4) -> None:
        self.weights = {"cross_entropy_loss": 1.0, "z_loss": z_weight}

    def counts(self, step: Step) -> dict[str, float]:
        return dict.fromkeys(self.weights, step.corpus.count_supervised(step.samples))

    def sums(self, forward: ForwardPass) -> dict[str, torch.Tensor]:
        return dict(zip(self.weights, forward.from_logits(both_terms).sum(dim=0), strict=True))


def both_terms(logits: torch.Tensor, targets: TargetRows) -> torch.Tensor:
    return torch.stack([F.cross_entropy(logits, targets.tokens, reduction="none"), logits.logsumexp(-1).square()], 1)
