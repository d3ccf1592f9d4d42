"""Every collator implements this interface. It never changes a step's samples, so it cannot change the step's loss."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from app.batching.balance import deal
from app.batching.costs import Costs
from app.batching.prefix_tree import Ints, PrefixOrder, image_sizes
from app.batching.sampler import Step
from app.config import CollatorConfig, Layout
from app.data.corpus import Corpus

MicroBatches = Sequence[Sequence[int]]
"""Each micro-batch is a list of its samples' indices in the corpus."""


@dataclass(frozen=True)
class Assignment:
    ranks: Sequence[MicroBatches]
    """Each entry holds the micro-batches of one data-parallel rank."""
    share_prefixes: bool
    """If true, a sample leaves out the prefix that it has in common with the sample before it."""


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
        """Return the size of the slot, padding included, that a micro-batch gives to each sample of these lengths.

        Any further slot is all padding. With no samples there must be one, for the dummy batch of an idle rank.
        """

    def padded_length(self, length: int) -> int:
        """Return the least budget that holds a sample of this length."""
        return length

    def prefix_order(self, step: Step, share_prefixes: bool) -> PrefixOrder:
        """Return the step's units. With `share_prefixes`, units that have a common prefix are sorted side by side."""
        corpus, ids = step.corpus, step.units
        if not share_prefixes:
            members = np.array(step.samples).reshape(len(ids), -1)
            lengths, supervised = corpus.lengths[members].sum(1), corpus.supervised[members].sum(1)
            return PrefixOrder.unshared(members[:, 0], lengths, supervised, _image_values(corpus, ids))
        if (size := corpus.group_size) > 1:
            return PrefixOrder.of_groups(ids, [[corpus.sample(at + side) for side in range(size)] for at in ids])
        return PrefixOrder.of_samples(ids, [corpus.sample(at) for at in ids])

    def deal(self, step: Step, micro_batches: MicroBatches) -> Sequence[MicroBatches]:
        """Spread finished micro-batches over the ranks, by their estimated cost."""
        corpus, costs = step.corpus, self.costs

        def cost(members: Sequence[int]) -> float:
            images = costs.per_image_value * _image_values(corpus, members)
            return float((costs.of_tokens(0, corpus.lengths[list(members)]) + images).sum())

        return deal(micro_batches, list(map(cost, micro_batches)), self.dp)


def _image_values(corpus: Corpus, samples: Sequence[int]) -> Ints:
    if not corpus.has_images:
        return np.zeros(len(samples), dtype=np.int64)
    return image_sizes([corpus.sample(index) for index in samples])[0]
