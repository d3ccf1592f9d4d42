"""What a collator does. It never changes a step's samples, so it cannot change the step's loss."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from app.batching.balance import deal
from app.batching.costs import Costs
from app.batching.prefix_tree import Ints, PrefixOrder
from app.batching.sampler import Step
from app.config import CollatorConfig, Layout

MicroBatches = Sequence[Sequence[int]]
"""The samples of each micro-batch, by their indices in the corpus."""


@dataclass(frozen=True)
class Assignment:
    ranks: Sequence[MicroBatches]
    """For each data-parallel rank."""
    share_prefixes: bool
    """Whether a sample leaves out the prefix that it has in common with the one before it."""


@dataclass(frozen=True)
class Collator(ABC):
    """A subclass's own dataclass fields are its options in the config."""

    layout: ClassVar[Layout]

    config: CollatorConfig
    dp: int
    cp: int
    costs: Costs

    @abstractmethod
    def assign(self, step: Step) -> Assignment:
        """Give each of `step.units` to one micro-batch of one rank, within `config.budget` tokens where it fits."""

    @abstractmethod
    def slots(self, lengths: Ints) -> list[int]:
        """The tokens, padding included, that a micro-batch gives to samples of these lengths.

        Any further slot is all padding. With no samples there must be one, for a rank that only keeps in step.
        """

    def padded_length(self, length: int) -> int:
        """The least budget that holds a sample of this length."""
        return length

    def prefix_order(self, step: Step, share_prefixes: bool) -> PrefixOrder:
        """The step's units, sorted so that those with a common prefix are neighbours if they are to share it."""
        corpus, ids = step.corpus, step.units
        if not share_prefixes:
            members = np.array(step.samples).reshape(len(ids), -1)
            return PrefixOrder.unshared(
                members[:, 0], corpus.lengths[members].sum(1), corpus.supervised[members].sum(1)
            )
        if corpus.paired:
            return PrefixOrder.of_pairs(ids, [(corpus.sample(at), corpus.sample(at + 1)) for at in ids])
        return PrefixOrder.of_samples(ids, [corpus.sample(at) for at in ids])

    def deal(self, step: Step, micro_batches: MicroBatches) -> Sequence[MicroBatches]:
        """Spread finished micro-batches over the ranks, by their estimated cost."""
        lengths = step.corpus.lengths
        weights = [float(self.costs.of_tokens(0, lengths[list(members)]).sum()) for members in micro_batches]
        return deal(micro_batches, weights, self.dp)
