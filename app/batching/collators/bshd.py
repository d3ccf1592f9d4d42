"""`collator=bshd` gives each sample a padded row, as transformers' own models expect."""

import math
from collections.abc import Sequence

import numpy as np

from app.arithmetic import round_up
from app.batching.collators.base import Assignment, Collator
from app.batching.prefix_tree import Ints
from app.batching.sampler import Step
from app.config import Layout

# What one more forward pass is taken to cost, as a share of the budget, against the padding that it would save.
_PASS_COST = 1 / 32


class Bshd(Collator):
    layout = Layout.bshd

    def assign(self, step: Step) -> Assignment:
        units = step.units
        lengths = step.corpus.lengths[list(step.samples)].reshape(len(units), -1)
        widths = [self.padded_length(longest) for longest in lengths.max(axis=1).tolist()]
        batches = by_length(widths, self.config.budget // lengths.shape[1], self.dp, step.multiple)
        return Assignment(self.deal(step, [[units[at] for at in batch] for batch in batches]), share_prefixes=False)

    def slots(self, lengths: Ints) -> list[int]:
        return [self.padded_length(int(lengths.max(initial=2)))] * max(len(lengths), 1)

    def padded_length(self, length: int) -> int:
        """Context parallelism cuts each row into 2·cp equal chunks."""
        chunks = 2 * self.cp if self.cp > 1 else 1
        return round_up(self.config.pad_to_length or length, math.lcm(self.config.pad_to_multiple, chunks))


def by_length(widths: Sequence[int], budget: int, dp: int, multiple: int = 1) -> list[list[int]]:
    """Sort the samples, longest first, and cut them into the batches that cost least.

    A batch costs its padded tokens and a fixed amount for its pass. Working back from the end, `cost[i]` is the least
    cost of the samples from i on, and `cut[i]` is where the batch that starts at i then ends. With widths
    [500, 490, 12, 10] and a pass worth 128, one batch costs 4·500 + 128 = 2128, and the best cut, after the second
    sample, costs (2·500 + 128) + (2·12 + 128) = 1280.

    All batches but the last have a `multiple` of rows, wherever the budget holds that many.
    """
    order = sorted(range(len(widths)), key=lambda index: -widths[index])
    cost, cut = np.zeros(len(order) + 1), [0] * len(order)
    for start in reversed(range(len(order))):
        width, left = widths[order[start]], len(order) - start
        most_rows = max(budget // width, 1)
        rows = np.arange(1, min(most_rows, left) + 1)
        if most_rows >= multiple:
            rows = rows[(rows % multiple == 0) | (rows == left)]
        totals = rows * width + budget * _PASS_COST + cost[start + rows]
        cost[start], cut[start] = totals.min(), start + int(rows[totals.argmin()])
    batches, start = [], 0
    while start < len(order):
        batches.append(order[start : cut[start]])
        start = cut[start]

    # Halve the largest batches rather than leave a rank idle.
    while len(batches) % dp and (divisible := [batch for batch in batches if len(batch) > multiple]):
        largest = max(divisible, key=lambda batch: len(batch) * widths[batch[0]])
        half = max(len(largest) // 2 // multiple, 1) * multiple
        batches.remove(largest)
        batches += [largest[:half], largest[half:]]
    return batches
