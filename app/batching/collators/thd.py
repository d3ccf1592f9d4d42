"""`collator=thd` lays samples end to end in one flat row, with no padding."""

import math

from app.batching.balance import across_ranks, fitting_groups, joined_rows
from app.batching.collators.base import Assignment, Collator
from app.batching.packing import balanced
from app.batching.prefix_tree import Ints, PrefixOrder
from app.batching.sampler import Step
from app.config import Layout


class Thd(Collator):
    layout = Layout.thd

    def assign(self, step: Step) -> Assignment:
        share, budget = self.config.share_prefixes, self.config.budget
        shares = across_ranks(self.prefix_order(step, share), self.costs, self.dp)
        ranks = [even_rows(own, budget) for own in shares]
        # All ranks make as many passes, so one with fewer rows may as well spread its samples over more.
        most = max(map(len, ranks))
        ranks = [
            rows if len(rows) == most else even_rows(own, budget, at_least=most)
            for rows, own in zip(ranks, shares, strict=True)
        ]
        return Assignment(ranks, share)

    def slots(self, lengths: Ints) -> list[int]:
        """Samples are not padded for CP, which takes any length. Each CP rank only needs a token or two."""
        padding = 2 * self.cp - int(lengths.sum())
        return [*lengths.tolist(), padding] if padding > 0 else lengths.tolist()


def even_rows(ordered: PrefixOrder, budget: int, at_least: int = 0) -> list[list[int]]:
    """Split the samples into few rows of similar length, within the budget. A longer sample gets a row of its own."""
    if ordered.tokens <= budget and at_least <= 1:
        return [ordered.ids.tolist()] if len(ordered) else []
    groups = fitting_groups(ordered, budget)
    sizes = [group.tokens for group in groups]
    count = max(math.ceil(sum(min(size, budget) for size in sizes) / budget), at_least)
    while True:
        rows = [row for row in balanced(sizes, count, refine=False) if row]
        if all(len(row) == 1 or sum(sizes[at] for at in row) <= budget for row in rows):
            return joined_rows(groups, rows)
        count += 1 + count // 50
