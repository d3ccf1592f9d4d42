"""`objective=reward` trains a reward model on preference pairs, with the Bradley-Terry loss."""

import math
from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from app.data.corpus import Corpus
from app.messages import UserError
from app.objectives.base import SampleResults, require_setting
from app.objectives.pairwise import REWARD_METRICS, Pairs, PairwiseObjective, reward_metrics

_USUAL_COLUMN = "margin"


class Reward(PairwiseObjective):
    scores_samples = True
    score_labels = ("reward",)

    def __init__(self, margin: str | None = _USUAL_COLUMN, center_weight: float = 0.0) -> None:
        """`margin` names a column. Only the usual one may be absent, and then the margin is 0."""
        if not (margin is None or isinstance(margin, str)):
            raise UserError(f"objective.margin is {margin!r}. Set it to the name of a column, or to null for none.")
        require_setting("center_weight", center_weight, lambda value: 0 <= value < math.inf, "to 0 or more")
        self._margin = margin
        self.fields = {} if margin is None else {margin: float}
        self.field_defaults = {_USUAL_COLUMN: 0.0}
        losses = {"ranking_loss": 1.0, "center_loss": center_weight} if center_weight else {"loss": 1.0}
        self.weights = losses | REWARD_METRICS

    def terms(self, pairs: Pairs) -> Mapping[str, Tensor]:
        chosen, rejected = pairs.scores
        losses = -F.logsigmoid(chosen - rejected - (0 if self._margin is None else pairs.field(self._margin)))
        ranking = {"ranking_loss" if "ranking_loss" in self.weights else "loss": losses}
        return ranking | {"center_loss": (chosen + rejected).square()} | reward_metrics(chosen, rejected)

    def record_results(self, corpus: Corpus, results: SampleResults) -> dict[str, NDArray[Any]]:
        return super().record_results(corpus, results) | {"reward_rejected": results.head[1::2, 0]}
