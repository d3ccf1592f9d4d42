"""From a step to one rank's micro-batches."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from app.batching.batch import Batch, lay_out
from app.batching.collators import build_collator
from app.batching.collators.base import Assignment, Collator
from app.batching.costs import Costs
from app.batching.microbatch import MicroBatch, shard
from app.batching.prefix_tree import added_lengths
from app.batching.sampler import Step
from app.config import CollatorConfig, Layout
from app.data.sample import Sample
from app.messages import UserError


@dataclass(frozen=True)
class Batcher:
    config: CollatorConfig
    pad_id: int
    dp: int = 1
    cp: int = 1
    costs: Costs = field(default_factory=Costs)

    @functools.cached_property
    def collator(self) -> Collator:
        return build_collator(self.config, self.dp, self.cp, self.costs)

    def with_budget(self, max_tokens: int) -> "Batcher":
        return replace(self, config=replace(self.config, max_tokens=max_tokens))

    def assign(self, step: Step) -> Assignment:
        """The collator's assignment, with both samples of each pair, and as many micro-batches for every rank."""
        found = self.collator.assign(step)
        assigned = sorted(unit for rank in found.ranks for members in rank for unit in members)
        if len(found.ranks) != self.dp or assigned != sorted(step.units):
            name = type(self.collator).__name__
            raise UserError(f"{name}.assign must give each of step.units once, to one of {self.dp} ranks.")
        sides, passes = range(2 if step.corpus.paired else 1), max(map(len, found.ranks))
        ranks = []
        for rank in found.ranks:
            own = [[unit + side for unit in members for side in sides] for members in rank]
            ranks.append(own + [[] for _ in range(passes - len(own))])
        return replace(found, ranks=ranks)

    def batches(self, step: Step, assignment: Assignment, dp_rank: int) -> Iterator[list[Batch]]:
        """Those of each backward pass: one or, since `bshd` pads the two sides of pairs independently, two."""
        sides_apart = step.corpus.paired and self.config.layout is Layout.bshd
        for members in assignment.ranks[dp_rank]:
            batches = []
            for group in [members[::2], members[1::2]] if sides_apart else [members]:
                batch = self.collate([step.corpus.sample(index) for index in group], assignment.share_prefixes)
                batches.append(replace(batch, sample_ids=tuple(group)))
            yield batches

    def passes(self, step: Step, dp_rank: int, cp_rank: int) -> list[list[MicroBatch]]:
        passes = self.batches(step, self.assign(step), dp_rank)
        return [[self.shard(batch, cp_rank) for batch in batches] for batches in passes]

    def collate(self, samples: Sequence[Sample], share_prefixes: bool = False) -> Batch:
        added = added_lengths(samples, share_prefixes)
        return lay_out(samples, added, self.collator.slots(added), self.config, self.pad_id)

    def shard(self, batch: Batch, cp_rank: int) -> MicroBatch:
        return shard(batch, cp_rank, self.cp, self.costs)
