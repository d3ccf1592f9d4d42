"""`objective=simpo` is Simple Preference Optimization (Meng et al., 2024), which needs no reference model."""

import math
from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor

from app.objectives.base import require_positive, require_setting
from app.objectives.pairwise import REWARD_METRICS, Pairs, PairwiseObjective, reward_metrics


class Simpo(PairwiseObjective):
    def __init__(self, beta: float = 2.0, gamma: float = 1.0) -> None:
        require_positive(beta=beta)
        require_setting("gamma", gamma, lambda value: 0 <= value < math.inf, "to 0 or more")
        self._beta = beta
        self._gamma = gamma
        self.weights = {"loss": 1.0} | REWARD_METRICS

    def terms(self, pairs: Pairs) -> Mapping[str, Tensor]:
        chosen, rejected = self._beta * pairs.log_probabilities / pairs.lengths
        return {"loss": -F.logsigmoid(chosen - rejected - self._gamma)} | reward_metrics(chosen, rejected)
