"""Reward-weighted regression (Peters and Schaal, 2007), which needs a column. reward_weighted.yaml selects it."""

import numpy as np
import torch

from app.batching.sampler import Step
from app.objectives import ForwardPass, Objective


class RewardWeighted(Objective):
    """Each sample's cross-entropy is weighted by exp(reward / temperature)."""

    def __init__(self, column: str = "reward", temperature: float = 1.0) -> None:
        self.column, self.temperature = column, temperature
        self.fields = {column: float}

    def counts(self, step: Step) -> dict[str, float]:
        shares = np.exp(step.corpus.field(self.column, step.samples) / self.temperature)
        return {"loss": shares @ step.corpus.supervised[list(step.samples)]}

    def sums(self, forward: ForwardPass) -> dict[str, torch.Tensor]:
        shares = (forward.field(self.column) / self.temperature).exp()
        return {"loss": -(shares * forward.own_log_probabilities()).sum()}
