"""From a step to each rank's batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from app.batching.balance import across_ranks, by_length, deal, even_rows, packed_rows
from app.batching.batch import Batch, bshd_width, collate
from app.batching.costs import Costs
from app.batching.microbatch import MicroBatch, shard
from app.batching.prefix_tree import PrefixOrder
from app.batching.sampler import Step
from app.config import CollatorConfig, Layout
from app.data.corpus import Corpus
from app.data.sample import Sample

Groups = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Assignment:
    ranks: Sequence[Groups]
    """For each data-parallel rank, the samples of each micro-batch. Ranks move in step, so all have as many."""
    folded: bool
    """Whether a micro-batch computes its samples' common prefixes once."""


@dataclass(frozen=True)
class Batcher:
    collator: CollatorConfig
    pad_id: int
    dp: int = 1
    cp: int = 1
    costs: Costs = field(default_factory=Costs)

    def assign(self, step: Step) -> Assignment:
        """A pair's loss needs both of its sides, so here it counts as one sample, known by its chosen side."""
        corpus, layout, budget = step.corpus, self.collator.layout, self.collator.budget
        sides = np.array(step.samples).reshape(-1, 2 if corpus.paired else 1)
        ids = sides[:, 0]
        ordered = apart = PrefixOrder.unshared(
            ids, corpus.lengths[sides].sum(axis=1), corpus.supervised[sides].sum(axis=1)
        )
        folded = self.collator.share_prefixes and layout is not Layout.bshd
        if folded and corpus.paired:
            ordered = PrefixOrder.of_pairs(ids.tolist(), [(corpus.sample(at), corpus.sample(at + 1)) for at in ids])
        elif folded:
            ordered = PrefixOrder.of_samples(step.samples, [corpus.sample(index) for index in step.samples])

        if layout is Layout.thd:
            ranks = self._flat(ordered)
        elif layout is Layout.bshd:
            padded = np.vectorize(lambda length: bshd_width(length, self.collator, self.cp))(corpus.lengths[sides])
            batches = by_length(padded.max(axis=1).tolist(), budget // sides.shape[1], self.dp, step.multiple)
            ranks = self._deal(corpus, [ids[members].tolist() for members in batches])
        elif corpus.paired:
            ranks = self._deal(corpus, packed_rows(ordered, budget))
        else:
            rows: Groups = step.rows if step.row_tokens == budget else packed_rows(apart, budget)
            # Rows have one length, so sharing pays only if it saves one.
            fewer = packed_rows(ordered, budget) if folded else rows
            folded = len(fewer) < len(rows)
            ranks = self._deal(corpus, fewer if folded else rows)
        rounds = max(map(len, ranks))
        if corpus.paired:
            ranks = [[[at + side for at in members for side in (0, 1)] for members in rank] for rank in ranks]
        return Assignment([[*rank, *[()] * (rounds - len(rank))] for rank in ranks], folded)

    def batches(self, step: Step, assignment: Assignment, dp_rank: int) -> Iterator[list[Batch]]:
        """Those of each backward pass: one or, since `bshd` pads the sides of pairs independently, two."""
        apart = step.corpus.paired and self.collator.layout is Layout.bshd
        for members in assignment.ranks[dp_rank]:
            yield [
                replace(self.collate([*map(step.corpus.sample, group)], assignment.folded), sample_ids=tuple(group))
                for group in ([members[::2], members[1::2]] if apart else [members])
            ]

    def passes(self, step: Step, dp_rank: int, cp_rank: int) -> list[list[MicroBatch]]:
        passes = self.batches(step, self.assign(step), dp_rank)
        return [[self.shard(batch, cp_rank) for batch in batches] for batches in passes]

    def collate(self, samples: Sequence[Sample], folded: bool) -> Batch:
        return collate(samples, self.collator, self.cp, self.pad_id, folded)

    def shard(self, batch: Batch, cp_rank: int) -> MicroBatch:
        return shard(batch, cp_rank, self.cp, self.costs)

    def _flat(self, ordered: PrefixOrder) -> Sequence[Groups]:
        shares = across_ranks(ordered, self.costs, self.dp)
        ranks = [even_rows(share, self.collator.budget) for share in shares]
        rounds = max(map(len, ranks))
        return [
            rows if len(rows) == rounds else even_rows(share, self.collator.budget, at_least=rounds)
            for rows, share in zip(ranks, shares, strict=True)
        ]

    def _deal(self, corpus: Corpus, groups: Groups) -> Sequence[Groups]:
        weights = [float(self.costs.of_tokens(0, corpus.lengths[list(members)]).sum()) for members in groups]
        return deal(groups, weights, self.dp)
