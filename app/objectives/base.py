"""What a step minimises. An objective is a weighted sum of means, whose sums the ranks add up."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from app.batching.microbatch import MicroBatch, moved
from app.batching.sampler import Step
from app.config import ObjectiveConfig
from app.model.forward import Losses
from app.parallel.collectives import ContextGroup

Forward = Callable[..., Losses]


class Objective(Protocol):
    weights: Sequence[float]
    """Of each term's mean in the loss."""

    def counts(self, step: Step) -> list[int]:
        """What divides each term's sum over a whole step."""

    def sums(self, forward: Forward, step: Step, batches: Sequence[MicroBatch]) -> tuple[Tensor, Tensor]:
        """This rank's part of each term, from the batches of one pass, and their balancing loss."""

    def figures(self, means: Sequence[float]) -> dict[str, float]:
        """What is logged beside the loss."""


class CrossEntropy:
    weights: Sequence[float] = (1.0,)

    def counts(self, step: Step) -> list[int]:
        return [step.corpus.count_supervised(step.samples)]

    def sums(self, forward: Forward, step: Step, batches: Sequence[MicroBatch]) -> tuple[Tensor, Tensor]:
        losses, balance = forward(*batches, each=not torch.is_grad_enabled())
        return losses.sum()[None], balance

    def figures(self, means: Sequence[float]) -> dict[str, float]:
        return {}


class Preference:
    """Direct Preference Optimization (Rafailov and others, 2023). A pair's chosen side is its even sample."""

    _TERMS = ("dpo_loss", "sft_loss", "reward_margin", "reward_accuracy", "reward_chosen")

    def __init__(self, config: ObjectiveConfig, cp: ContextGroup) -> None:
        self._config, self._cp = config, cp
        self.weights: Sequence[float] = (1.0, config.sft_weight, 0.0, 0.0, 0.0)
        self.references: dict[str, NDArray[np.float64]] = {}
        """Each sample's log-probability under the original weights, by its corpus's digest."""

    def counts(self, step: Step) -> list[int]:
        pairs = len(step.records)
        return [pairs, step.corpus.count_supervised(step.samples[::2]), pairs, pairs, pairs]

    def sums(self, forward: Forward, step: Step, batches: Sequence[MicroBatch]) -> tuple[Tensor, Tensor]:
        config = self._config
        ids, own, balance = log_probabilities(forward, batches)
        whole = own.detach().clone()
        if len(ids):
            self._cp.all_reduce_sum(whole)
        # Each rank of a CP group has the whole sample's value, and the gradient of its own tokens.
        policy = whole + (own - own.detach())

        sides = np.stack([np.flatnonzero(ids % 2 == side) for side in (0, 1)])
        reference = moved(torch.from_numpy(self.references[step.corpus.digest][ids[sides]]), own.device)
        policy = policy[moved(torch.from_numpy(sides), own.device)]
        rewards = config.beta * (policy - reference)
        margins = rewards[0] - rewards[1]
        losses = -(1 - config.label_smoothing) * F.logsigmoid(margins) - config.label_smoothing * F.logsigmoid(-margins)
        terms = torch.stack([losses, -policy[0], margins, (margins > 0).double(), rewards[0]]).sum(dim=1)
        # The values are summed over all ranks, so each takes its share. The gradient is its own already.
        return terms - terms.detach() * (1 - 1 / self._cp.size), balance

    def figures(self, means: Sequence[float]) -> dict[str, float]:
        skipped = () if self._config.sft_weight else self._TERMS[:2]
        return {name: mean for name, mean in zip(self._TERMS, means, strict=True) if name not in skipped}


def log_probabilities(forward: Forward, batches: Sequence[MicroBatch]) -> tuple[NDArray[np.int64], Tensor, Tensor]:
    """The batches' samples, each one's log-probability over this rank's tokens, and the balancing loss."""
    losses, balance = forward(*batches, each=True)
    firsts = np.cumsum([0, *(len(batch.sample_ids) for batch in batches)]).tolist()
    token_to_cp_rank = torch.cat([batch.targets.samples + first for batch, first in zip(batches, firsts, strict=False)])
    ids = np.array([sample for batch in batches for sample in batch.sample_ids], dtype=np.int64)
    return (
        ids,
        losses.new_zeros(len(ids), dtype=torch.float64).index_add(0, token_to_cp_rank, -losses.double()),
        balance,
    )
