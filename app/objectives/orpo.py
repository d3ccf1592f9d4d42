"""`objective=orpo` is Odds Ratio Preference Optimization (Hong et al., 2024), which needs no reference model."""

from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor

from app.objectives.base import require_positive
from app.objectives.pairwise import REWARD_METRICS, Pairs, PairwiseObjective, reward_metrics

# An answer that is certain in fp32 has a log-probability of 0, and would have infinite odds.
_NEAREST_TO_CERTAIN = -1e-8


class Orpo(PairwiseObjective):
    def __init__(self, beta: float = 0.1) -> None:
        """`beta` is the paper's lambda, the weight of the odds ratio's term."""
        require_positive(beta=beta)
        self._beta = beta
        self.weights = {"sft_loss": 1.0, "odds_loss": beta} | REWARD_METRICS

    def terms(self, pairs: Pairs) -> Mapping[str, Tensor]:
        means = pairs.log_probabilities / pairs.lengths
        chosen, rejected = means - (-means.clamp(max=_NEAREST_TO_CERTAIN).expm1()).log()
        losses = {"sft_loss": -means[0], "odds_loss": -F.logsigmoid(chosen - rejected)}
        return losses | reward_metrics(*(self._beta * means))
