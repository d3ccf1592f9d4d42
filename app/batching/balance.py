"""Which data-parallel rank takes each of a step's samples, and which of them share a forward pass."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from app.batching.costs import Costs
from app.batching.packing import balanced, pack
from app.batching.prefix_tree import PrefixOrder

# What one more forward pass is taken to cost, as a share of the token budget, when bshd weighs it
# against the padding that it would save.
_PASS_COST = 1 / 32
# The largest family that is kept together, as a share of a rank's work. Each is tried.
_GROUP_SHARES = (math.inf, 4.0, 2.0, 1.4, 1.0, 0.5, 0.25, 0.0)


def work(ordered: PrefixOrder, costs: Costs) -> float:
    return float(costs.of_tokens(ordered.shared, ordered.lengths).sum() + costs.per_target * ordered.supervised.sum())


def across_ranks(ordered: PrefixOrder, costs: Costs, dp: int) -> list[PrefixOrder]:
    """Spread the samples so that the slowest rank has least to do. Relatives are parted only where that helps."""
    if dp == 1:
        return [ordered]
    own = costs.of_tokens(ordered.shared, ordered.lengths) + costs.per_target * ordered.supervised
    before, inherited = np.concatenate([[0], own.cumsum()]), costs.of_tokens(0, ordered.shared)

    def cost(group: range) -> float:
        return before[group.stop] - before[group.start] + inherited[group.start]

    best: list[PrefixOrder] = []
    groups, least = _prefix_groups(ordered), math.inf
    for share in _GROUP_SHARES:
        smaller = []
        while groups:
            group = groups.pop()
            if len(group) == 1 or cost(group) <= share * before[-1] / dp:
                smaller.append(group)
            else:
                groups += _halves(group, ordered)
        groups = smaller
        bins = balanced([cost(group) for group in groups], dp)
        ranks = [ordered.pick([at for member in members for at in groups[member]]) for members in bins]
        if (slowest := max(work(rank, costs) for rank in ranks)) < least:
            best, least = ranks, slowest
        if len(groups) == len(ordered) or least <= 1.01 * before[-1] / dp:
            break
    return best


def _prefix_groups(ordered: PrefixOrder, cuts: Sequence[int] = ()) -> list[range]:
    bounds = sorted({*np.flatnonzero(ordered.shared == 0).tolist(), *cuts, len(ordered)})
    return [range(*pair) for pair in itertools.pairwise(bounds)]


def _halves(group: range, ordered: PrefixOrder) -> list[range]:
    """Cut where least is shared, and of those places nearest the middle."""
    shared = ordered.shared[group.start + 1 : group.stop]
    weakest = np.flatnonzero(shared == shared.min())
    cut = 1 + int(weakest[np.abs(weakest - len(shared) // 2).argmin()])
    return [group[:cut], group[cut:]]


def _fitting_groups(ordered: PrefixOrder, budget: int) -> list[PrefixOrder]:
    """Cut families to the budget, so that the fewest tokens are computed twice."""
    if not ordered.shared.any():
        return [ordered.pick([at]) for at in range(len(ordered))]
    before = np.concatenate([[0], (ordered.lengths - ordered.shared).cumsum()])
    furthest = np.searchsorted(before, budget + before[:-1] - ordered.shared, side="right") - 1
    repeated, cut = np.zeros(len(ordered) + 1, dtype=np.int64), [0] * len(ordered)
    for start in reversed(range(len(ordered))):
        end = max(int(furthest[start]), start + 1)
        cut[start] = end - int(repeated[end:start:-1].argmin())
        repeated[start] = ordered.shared[start] + repeated[cut[start]]
    cuts = [0]
    while cuts[-1] < len(ordered):
        cuts.append(cut[cuts[-1]])
    return [ordered.pick(group) for group in _prefix_groups(ordered, cuts)]


def even_rows(ordered: PrefixOrder, budget: int, at_least: int = 0) -> list[list[int]]:
    """`thd`: few rows, about equally long, within the budget. A sample over it gets a row of its own."""
    if ordered.tokens <= budget and at_least <= 1:
        return [ordered.ids.tolist()] if len(ordered) else []
    groups = _fitting_groups(ordered, budget)
    sizes = [group.tokens for group in groups]
    count = max(math.ceil(sum(min(size, budget) for size in sizes) / budget), at_least)
    while True:
        rows = [row for row in balanced(sizes, count, refine=False) if row]
        if all(len(row) == 1 or sum(sizes[at] for at in row) <= budget for row in rows):
            return _joined(groups, rows)
        count += 1 + count // 50


def packed_rows(ordered: PrefixOrder, capacity: int) -> list[list[int]]:
    groups = _fitting_groups(ordered, capacity)
    return _joined(groups, pack([group.tokens for group in groups], capacity))


def _joined(groups: Sequence[PrefixOrder], rows: Sequence[Sequence[int]]) -> list[list[int]]:
    return [[sample for at in sorted(row) for sample in groups[at].ids.tolist()] for row in rows]


def by_length(widths: Sequence[int], budget: int, dp: int, multiple: int = 1) -> list[list[int]]:
    """`bshd`: cut the samples, longest first, into the batches with the least padded tokens plus passes.

    All but the last have a `multiple` of rows, wherever the budget holds that many.
    """
    order = sorted(range(len(widths)), key=lambda index: -widths[index])
    cost, cut = np.zeros(len(order) + 1), [0] * len(order)
    for start in reversed(range(len(order))):
        width = widths[order[start]]
        rows = np.arange(1, min(max(budget // width, 1), len(order) - start) + 1)
        if budget // width >= multiple:
            rows = rows[(rows % multiple == 0) | (rows == len(order) - start)]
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


def deal(groups: Sequence[Sequence[int]], weights: Sequence[float], dp: int) -> list[list[Sequence[int]]]:
    """Whole micro-batches to ranks, a round at a time: the heaviest of a round to the rank with least so far."""
    order = sorted(range(len(groups)), key=lambda index: -weights[index])
    ranks: list[list[Sequence[int]]] = [[] for _ in range(dp)]
    loads = [0.0] * dp
    for start in range(0, len(order), dp):
        for index, rank in zip(order[start : start + dp], sorted(range(dp), key=loads.__getitem__), strict=False):
            ranks[rank].append(groups[index])
            loads[rank] += weights[index]
    return ranks
