"""`objective=dpo` is Direct Preference Optimization (Rafailov et al., 2023). The reference is the original model."""

import math
from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor

from app.batching.sampler import Step
from app.objectives.base import require_positive, require_setting
from app.objectives.pairwise import REWARD_METRICS, Pairs, ReferencedPairs, reward_metrics


class Dpo(ReferencedPairs):
    def __init__(self, beta: float = 0.1, label_smoothing: float = 0.0, sft_weight: float = 0.0) -> None:
        require_positive(beta=beta)
        require_setting("label_smoothing", label_smoothing, lambda value: 0 <= value < 0.5, "from 0 to below 0.5")
        require_setting("sft_weight", sft_weight, lambda value: 0 <= value < math.inf, "to 0 or more")
        self._beta, self._smoothing = beta, label_smoothing
        losses = {"dpo_loss": 1.0, "sft_loss": sft_weight} if sft_weight else {"loss": 1.0}
        self.weights = losses | REWARD_METRICS

    def counts(self, step: Step) -> Mapping[str, float]:
        chosen_tokens = step.corpus.total_weight(step.units)
        return {**super().counts(step), "sft_loss": chosen_tokens}

    def per_pair(self, name: str, values: Tensor, pairs: Pairs) -> Tensor:
        return values / pairs.lengths[0] if name == "sft_loss" else values

    def terms(self, pairs: Pairs) -> Mapping[str, Tensor]:
        chosen, rejected = self._beta * self.gains(pairs)
        margins = chosen - rejected
        losses = -(1 - self._smoothing) * F.logsigmoid(margins) - self._smoothing * F.logsigmoid(-margins)
        terms = {"dpo_loss" if "dpo_loss" in self.weights else "loss": losses, "sft_loss": -pairs.log_probabilities[0]}
        return terms | reward_metrics(chosen, rejected)
