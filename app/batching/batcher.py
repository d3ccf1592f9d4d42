"""The batcher turns an optimizer step into one rank's micro-batches."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from app.batching.batch import Batch, lay_out
from app.batching.collators import build_collator
from app.batching.collators.base import Assignment, Collator
from app.batching.costs import Costs
from app.batching.images import ImageRules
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
    image_rules: ImageRules | None = None
    shift: int = 1
    """A language model predicts a supervised token from the one before it. A model that scores it has a shift of 0."""

    @functools.cached_property
    def collator(self) -> Collator:
        return build_collator(self.config, self.dp, self.cp, self.costs)

    def with_budget(self, max_tokens: int) -> "Batcher":
        return replace(self, config=replace(self.config, max_tokens=max_tokens))

    def without_fixed_rows(self) -> "Batcher":
        """Return a batcher that takes samples of any length, and that the same forward pass can run."""
        layout = Layout.thd if self.config.layout is Layout.packed else self.config.layout
        return replace(self, config=replace(self.config, layout=layout, pad_to_length=None, _target_=None, options={}))

    def assign(self, step: Step) -> Assignment:
        """Return the collator's assignment with all samples of each group, and as many passes for every rank."""
        found = self.collator.assign(step)
        assigned = sorted(unit for rank in found.ranks for members in rank for unit in members)
        if len(found.ranks) != self.dp or assigned != sorted(step.units):
            name = type(self.collator).__name__
            raise UserError(f"{name}.assign must give each of step.units once, to one of {self.dp} ranks.")
        sides, passes = range(step.corpus.group_size), max(map(len, found.ranks))
        ranks = []
        for rank in found.ranks:
            own = [[unit + side for unit in members for side in sides] for members in rank]
            ranks.append(own + [[] for _ in range(passes - len(own))])
        return replace(found, ranks=ranks)

    def batches(self, step: Step, assignment: Assignment, dp_rank: int) -> Iterator[list[Batch]]:
        """Yield the batches of each pass. That is one batch, except that `bshd` pads each side of its groups apart."""
        sides = step.corpus.group_size if self.config.layout is Layout.bshd else 1
        for members in assignment.ranks[dp_rank]:
            batches = []
            for group in (members[side::sides] for side in range(sides)):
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
        return shard(batch, cp_rank, self.cp, self.costs, self.image_rules, self.shift)
