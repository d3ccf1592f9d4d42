"""Which data-parallel rank takes each of a step's samples, and which of them share a forward pass."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from app.batching.costs import Costs
from app.batching.packing import balanced, pack
from app.batching.prefix_tree import Lineup

# What one more forward pass is taken to cost, as a share of the token budget, when bshd weighs it
# against the padding that it would save.
_PASS_COST = 1 / 32
# The largest family that is kept together, as a share of a rank's work. Each is tried.
_FAMILY_SHARES = (math.inf, 4.0, 2.0, 1.4, 1.0, 0.5, 0.25, 0.0)


def work(lineup: Lineup, costs: Costs) -> float:
    return float(costs.of_tokens(lineup.shared, lineup.lengths).sum() + costs.per_target * lineup.supervised.sum())


def across_ranks(lineup: Lineup, costs: Costs, dp: int) -> list[Lineup]:
    """Spread the samples so that the slowest rank has least to do. Relatives are parted only where that helps."""
    if dp == 1:
        return [lineup]
    own = costs.of_tokens(lineup.shared, lineup.lengths) + costs.per_target * lineup.supervised
    before, inherited = np.concatenate([[0], own.cumsum()]), costs.of_tokens(0, lineup.shared)

    def cost(family: range) -> float:
        return before[family.stop] - before[family.start] + inherited[family.start]

    best: list[Lineup] = []
    families, least = _families(lineup), math.inf
    for share in _FAMILY_SHARES:
        smaller = []
        while families:
            family = families.pop()
            if len(family) == 1 or cost(family) <= share * before[-1] / dp:
                smaller.append(family)
            else:
                families += _halves(family, lineup)
        families = smaller
        bins = balanced([cost(family) for family in families], dp)
        ranks = [lineup.pick([at for member in members for at in families[member]]) for members in bins]
        if (slowest := max(work(rank, costs) for rank in ranks)) < least:
            best, least = ranks, slowest
        if len(families) == len(lineup) or least <= 1.01 * before[-1] / dp:
            break
    return best


def _families(lineup: Lineup, cuts: Sequence[int] = ()) -> list[range]:
    bounds = sorted({*np.flatnonzero(lineup.shared == 0).tolist(), *cuts, len(lineup)})
    return [range(*pair) for pair in itertools.pairwise(bounds)]


def _halves(family: range, lineup: Lineup) -> list[range]:
    """Cut where least is shared, and of those places nearest the middle."""
    shared = lineup.shared[family.start + 1 : family.stop]
    weakest = np.flatnonzero(shared == shared.min())
    cut = 1 + int(weakest[np.abs(weakest - len(shared) // 2).argmin()])
    return [family[:cut], family[cut:]]


def _fitting_families(lineup: Lineup, budget: int) -> list[Lineup]:
    """Cut families to the budget, so that the fewest tokens are computed twice."""
    if not lineup.shared.any():
        return [lineup.pick([at]) for at in range(len(lineup))]
    before = np.concatenate([[0], (lineup.lengths - lineup.shared).cumsum()])
    furthest = np.searchsorted(before, budget + before[:-1] - lineup.shared, side="right") - 1
    repeated, cut = np.zeros(len(lineup) + 1, dtype=np.int64), [0] * len(lineup)
    for start in reversed(range(len(lineup))):
        end = max(int(furthest[start]), start + 1)
        cut[start] = end - int(repeated[end:start:-1].argmin())
        repeated[start] = lineup.shared[start] + repeated[cut[start]]
    cuts = [0]
    while cuts[-1] < len(lineup):
        cuts.append(cut[cuts[-1]])
    return [lineup.pick(family) for family in _families(lineup, cuts)]


def even_rows(lineup: Lineup, budget: int, at_least: int = 0) -> list[list[int]]:
    """`thd`: few rows, about equally long, within the budget. A sample over it gets a row of its own."""
    if lineup.tokens <= budget and at_least <= 1:
        return [lineup.ids.tolist()] if len(lineup) else []
    families = _fitting_families(lineup, budget)
    sizes = [family.tokens for family in families]
    count = max(math.ceil(sum(min(size, budget) for size in sizes) / budget), at_least)
    while True:
        rows = [row for row in balanced(sizes, count, refine=False) if row]
        if all(len(row) == 1 or sum(sizes[at] for at in row) <= budget for row in rows):
            return _joined(families, rows)
        count += 1 + count // 50


def packed_rows(lineup: Lineup, capacity: int) -> list[list[int]]:
    families = _fitting_families(lineup, capacity)
    return _joined(families, pack([family.tokens for family in families], capacity))


def _joined(families: Sequence[Lineup], rows: Sequence[Sequence[int]]) -> list[list[int]]:
    return [[sample for at in sorted(row) for sample in families[at].ids.tolist()] for row in rows]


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
