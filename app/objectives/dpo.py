"""`objective=dpo`: Direct Preference Optimization (Rafailov and others, 2023), against the original weights."""

from collections.abc import Mapping

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from app.batching.sampler import Step
from app.model.dropout import without_dropout
from app.objectives.base import SetupContext
from app.objectives.pairwise import Pairs, PairwiseObjective


class Dpo(PairwiseObjective):
    def __init__(self, beta: float, label_smoothing: float, sft_weight: float) -> None:
        self._beta, self._smoothing = beta, label_smoothing
        losses = {"dpo_loss": 1.0, "sft_loss": sft_weight} if sft_weight else {"loss": 1.0}
        self.weights = losses | dict.fromkeys(["reward_margin", "reward_accuracy", "reward_chosen"], 0.0)
        self.references: Mapping[str, NDArray[np.float64]] = {}

    def set_up(self, context: SetupContext) -> None:
        without_dropout(context.model)  # or the policy would differ from the reference by chance
        self.references = context.reference_log_probabilities()

    def counts(self, step: Step) -> Mapping[str, float]:
        chosen_tokens = step.corpus.total_weight(step.samples[::2])
        return {**super().counts(step), "sft_loss": chosen_tokens}

    def per_pair(self, name: str, values: Tensor, pairs: Pairs) -> Tensor:
        return values / pairs.lengths[0] if name == "sft_loss" else values

    def terms(self, pairs: Pairs) -> Mapping[str, Tensor]:
        reference = pairs.look_up(self.references[pairs.corpus.digest])
        chosen, rejected = self._beta * (pairs.log_probabilities - reference)
        margins = chosen - rejected
        losses = -(1 - self._smoothing) * F.logsigmoid(margins) - self._smoothing * F.logsigmoid(-margins)
        return {
            "dpo_loss" if "dpo_loss" in self.weights else "loss": losses,
            "sft_loss": -pairs.log_probabilities[0],
            "reward_margin": margins,
            "reward_accuracy": margins > 0,
            "reward_chosen": chosen,
        }
