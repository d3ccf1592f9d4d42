"""The collators use these functions to balance load while keeping prefixes shared.

A prefix group is a run of samples in `PrefixOrder` in which each shares a prefix with the one before it.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from app.batching.costs import Costs
from app.batching.packing import balanced
from app.batching.prefix_tree import PrefixOrder

# The largest prefix group that is kept together, as a share of a rank's work. Each is tried in turn.
_GROUP_SHARES = (math.inf, 4.0, 2.0, 1.4, 1.0, 0.5, 0.25, 0.0)


def work(ordered: PrefixOrder, costs: Costs) -> float:
    return float(_own_work(ordered, costs).sum())


def _own_work(ordered: PrefixOrder, costs: Costs) -> NDArray[np.float64]:
    """Return what each sample adds to the work of those before it."""
    beside_layers = costs.per_target * ordered.supervised + costs.per_image_value * ordered.encoded_values
    return costs.of_tokens(ordered.shared, ordered.lengths) + beside_layers


def across_ranks(ordered: PrefixOrder, costs: Costs, dp: int) -> list[PrefixOrder]:
    """Spread the samples so that the slowest rank has least to do. Prefix groups are split only where that helps.

    The groups go to the ranks whole at first, and then halved again and again. The best result is kept.
    """
    if dp == 1:
        return [ordered]
    before = np.concatenate([[0], _own_work(ordered, costs).cumsum()])
    shared_images = costs.per_image_value * (ordered.image_values - ordered.encoded_values)
    inherited = costs.of_tokens(0, ordered.shared) + shared_images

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
    """Cut a group in two where the shared prefix is shortest. Of equal cuts, take the one nearest the middle."""
    shared = ordered.shared[group.start + 1 : group.stop]
    weakest = np.flatnonzero(shared == shared.min())
    cut = 1 + int(weakest[np.abs(weakest - len(shared) // 2).argmin()])
    return [group[:cut], group[cut:]]


def fitting_groups(ordered: PrefixOrder, budget: int) -> list[PrefixOrder]:
    """Cut the prefix groups to fit the budget, so that the fewest tokens are computed twice.

    A cut before sample i repeats the `shared[i]` tokens that it had in common with its neighbour. Working back from
    the end, `repeated[i]` is the least that is repeated if a group starts at i, and `cut[i]` is where it then ends.

    Take lengths [60, 70, 60, 70] with shared = [0, 50, 10, 50], and a budget of 140. The first three samples would
    fit, but a cut after them repeats 50 tokens. The cut after the second repeats only 10, and is chosen.
    """
    if not ordered.shared.any():
        return [ordered.pick([at]) for at in range(len(ordered))]
    tokens_before = np.concatenate([[0], (ordered.lengths - ordered.shared).cumsum()])
    # For each start, the furthest end within the budget. The first sample of a group computes all of its tokens.
    furthest = np.searchsorted(tokens_before, budget + tokens_before[:-1] - ordered.shared, side="right") - 1
    repeated, cut = np.zeros(len(ordered) + 1, dtype=np.int64), [0] * len(ordered)
    for start in reversed(range(len(ordered))):
        end = max(int(furthest[start]), start + 1)
        cut[start] = end - int(repeated[end:start:-1].argmin())  # of equal cuts, the furthest
        repeated[start] = ordered.shared[start] + repeated[cut[start]]
    cuts = [0]
    while cuts[-1] < len(ordered):
        cuts.append(cut[cuts[-1]])
    return [ordered.pick(group) for group in _prefix_groups(ordered, cuts)]


def joined_rows(groups: Sequence[PrefixOrder], rows: Sequence[Sequence[int]]) -> list[list[int]]:
    """Expand rows of group indices into rows of sample ids, still in prefix order."""
    return [[sample for at in sorted(row) for sample in groups[at].ids.tolist()] for row in rows]


def deal(groups: Sequence[Sequence[int]], weights: Sequence[float], dp: int) -> list[list[Sequence[int]]]:
    """Deal whole micro-batches to ranks in rounds. The heaviest of a round goes to the least loaded rank."""
    order = sorted(range(len(groups)), key=lambda index: -weights[index])
    ranks: list[list[Sequence[int]]] = [[] for _ in range(dp)]
    loads = [0.0] * dp
    for start in range(0, len(order), dp):
        for index, rank in zip(order[start : start + dp], sorted(range(dp), key=loads.__getitem__), strict=False):
            ranks[rank].append(groups[index])
            loads[rank] += weights[index]
    return ranks
