"""`objective=ipo` is Identity Preference Optimization (Azar et al., 2023). The reference is the original model."""

from collections.abc import Mapping

from torch import Tensor

from app.objectives.base import require_positive
from app.objectives.pairwise import REWARD_METRICS, Pairs, ReferencedPairs, reward_metrics


class Ipo(ReferencedPairs):
    def __init__(self, beta: float = 0.1) -> None:
        """`beta` is the paper's tau."""
        require_positive(beta=beta)
        self._beta = beta
        self.weights = {"loss": 1.0} | REWARD_METRICS

    def terms(self, pairs: Pairs) -> Mapping[str, Tensor]:
        chosen, rejected = self.gains(pairs) / pairs.lengths
        losses = (chosen - rejected - 1 / (2 * self._beta)).square()
        return {"loss": losses} | reward_metrics(self._beta * chosen, self._beta * rejected)
