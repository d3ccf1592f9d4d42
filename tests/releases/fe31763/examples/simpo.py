"""SimPO (Meng, Xia and Chen, 2024): a preference objective with no reference model. simpo.yaml selects it."""

from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor

from app.objectives.pairwise import Pairs, PairwiseObjective


class SimPO(PairwiseObjective):
    """An answer's reward is `beta` times its mean log-probability. The chosen one should lead by `gamma`."""

    def __init__(self, beta: float, gamma: float) -> None:
        self.beta, self.gamma = beta, gamma
        self.weights = {"loss": 1.0, "reward_margin": 0.0, "reward_accuracy": 0.0}

    def terms(self, pairs: Pairs) -> Mapping[str, Tensor]:
        chosen, rejected = self.beta * pairs.log_probabilities / pairs.lengths
        margins = chosen - rejected
        return {"loss": -F.logsigmoid(margins - self.gamma), "reward_margin": margins, "reward_accuracy": margins > 0}
