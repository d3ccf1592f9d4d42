"""These bin-packing functions take the sizes of items, and return the indices of the items in each bin."""

import heapq
from bisect import bisect_right
from collections.abc import Iterable, Sequence

import numpy as np

_PAIRS_TRIED = 32


def pack(sizes: Sequence[int], capacity: int) -> list[list[int]]:
    """Pack with `mffd`, and use its `close_gaps` variant if that saves a bin.

    Where all items are tiny, as chat samples in a long row are, MFFD runs out of the small ones that fill
    gaps, and then leaves half an item's room in each bin.
    """
    bins = mffd(sizes, capacity)
    if (len(bins) - 1) * capacity < sum(sizes):
        return bins
    return min(bins, mffd(sizes, capacity, close_gaps=True), key=len)


def mffd(sizes: Sequence[int], capacity: int, close_gaps: bool = False) -> list[list[int]]:
    """Pack by Modified First-Fit Decreasing (Johnson and Garey, 1985). Equal sizes are taken in their given order.

    Items are large (over 1/2 of the capacity), medium (over 1/3), small (over 1/6) or tiny. `close_gaps`
    departs from the algorithm: a bin's last places go to the pair that fills them best.
    """
    if sizes and max(sizes) > capacity:
        raise ValueError(f"an item of {max(sizes)} does not fit a bin of {capacity}")
    pool = _Pool(sizes)
    bins: list[list[int]] = []
    room: list[int] = []

    def open_bin() -> int:
        bins.append([])
        room.append(capacity)
        return len(bins) - 1

    def put(at: int, size: int) -> None:
        bins[at].append(pool.take(size))
        room[at] -= size

    def fill(at: int) -> None:
        while (size := pool.largest(room[at])) is not None:
            if close_gaps and bins[at] and size < room[at] < 3 * size and (pair := pool.pair(room[at])):
                size = pair[0] if sum(pair) > size else size
            put(at, size)

    # Each large item opens a bin.
    while (size := pool.largest(capacity)) is not None and 2 * size > capacity:
        put(open_bin(), size)
    # Forwards: the largest medium item that fits.
    for at in range(len(bins)):
        if (size := pool.largest(room[at])) is not None and 3 * size > capacity:
            put(at, size)
    # Backwards, where no medium item went: the smallest small item and the largest that still fits.
    for at in reversed(range(len(bins))):
        pair = pool.two_smallest(over=capacity // 6)
        if len(bins[at]) == 1 and len(pair) == 2 and sum(pair) <= room[at]:
            put(at, pair[0])
            put(at, pool.largest(room[at]) or pair[1])
    # Filling one bin at a time with the largest item that fits is first-fit decreasing.
    for at in range(len(bins)):
        fill(at)
    while pool.sizes:
        fill(open_bin())
    return bins


class _Pool:
    """The pool holds the items that are not yet placed, grouped by size."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._items: dict[int, list[int]] = {}
        for index in reversed(range(len(sizes))):
            self._items.setdefault(sizes[index], []).append(index)
        self.sizes = sorted(self._items)

    def largest(self, limit: int) -> int | None:
        at = bisect_right(self.sizes, limit)
        return self.sizes[at - 1] if at else None

    def two_smallest(self, over: int) -> list[int]:
        at = bisect_right(self.sizes, over)
        return [size for size in self.sizes[at : at + 2] for _ in self._items[size][:2]][:2]

    def pair(self, limit: int) -> tuple[int, int] | None:
        """Return the two sizes whose sum comes nearest to the limit without passing it, preferring similar sizes."""
        best, middle = None, bisect_right(self.sizes, limit // 2)
        for small in reversed(self.sizes[max(middle - _PAIRS_TRIED, 0) : middle]):
            large = self.largest(limit - small) or small
            if (large > small or len(self._items[small]) > 1) and (best is None or small + large > sum(best)):
                best = (large, small)
                if small + large == limit:
                    break
        return best

    def take(self, size: int) -> int:
        items = self._items[size]
        if len(items) == 1:
            del self.sizes[bisect_right(self.sizes, size) - 1]
        return items.pop()


def in_order(sizes: Iterable[int], capacity: int) -> list[list[int]]:
    """Cut a sequence into runs that fit. An item over the capacity stands alone."""
    runs: list[list[int]] = []
    used = 0
    for index, size in enumerate(sizes):
        if not runs or used + size > capacity:
            runs.append([])
            used = 0
        runs[-1].append(index)
        used += size
    return runs


def balanced(sizes: Sequence[float], count: int, refine: bool = True) -> list[list[int]]:
    """Spread items over `count` bins: the largest first, each into the emptiest bin.

    `refine` then lightens the fullest bin, by a move or a swap, for as long as one helps.
    """
    homes = [0] * len(sizes)
    loads = [(0.0, at) for at in range(count)]
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        load, homes[index] = loads[0]
        heapq.heapreplace(loads, (load + sizes[index], homes[index]))
    if refine:
        homes = _refined(sizes, homes, count)
    bins: list[list[int]] = [[] for _ in range(count)]
    for index, home in enumerate(homes):
        bins[home].append(index)
    return bins


def _refined(sizes: Sequence[float], first_homes: list[int], count: int) -> list[int]:
    # Each bin gets a dummy item of size 0, so that a move is just a swap with that item.
    size, home = np.array([*sizes, *[0.0] * count]), np.array([*first_homes, *range(count)])
    for _ in range(4 * count):
        loads = np.bincount(home, size, count)
        fullest = loads.argmax()
        if loads[fullest] <= 1.002 * loads.mean():
            break
        own = np.flatnonzero(home[: len(sizes)] == fullest)
        shed = size[own, None] - size
        gain = np.minimum(shed, loads[fullest] - loads[home] - shed)
        row, other = divmod(int(gain.argmax()), len(size))
        if gain[row, other] <= 1e-9 * loads[fullest]:
            break
        home[own[row]] = home[other]
        if other < len(sizes):
            home[other] = fullest
    return home[: len(sizes)].tolist()
