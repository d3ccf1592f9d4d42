"""A micro-batch's segment tree says what comes before each token. Every kind of token mixer derives its plan from it.

Samples `a b c`, `a b d` and `e` are laid out as `a b c d e`. Each is a *branch*, with a path from a root to its end.
Cut wherever a branch leaves another, the tokens make four *segments*:

    start   length   parent   depth
    0       2        -1       0        a b
    2       1        0        1        c
    3       1        0        1        d
    4       1        -1       0        e

Attention reads a branch's whole path, a convolution the last few tokens of it, and a scan starts each segment from the
state in which its parent ended.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from app.batching.batch import Batch
from app.batching.prefix_tree import Ints

# Padding is cut into branches of this length, so that a long tail costs attention little.
_PADDING_RUN = 64


class Branch(NamedTuple):
    """A branch is a sample, or a run of padding."""

    path: Ints
    own: int
    """This many tokens at the end of the path lie in the branch's own slot. The rest belong to an earlier branch."""
    span_ends: Ints

    @property
    def start(self) -> int:
        return int(self.path[-self.own])


class Segments(NamedTuple):
    """Each array has an entry for each segment. A parent comes before its children."""

    starts: Ints
    lengths: Ints
    parents: Ints
    depths: Ints


class Level(NamedTuple):
    """A level holds the segments of one depth, which a scan can take in one call."""

    lengths: list[int]
    parents: Ints
    """Each entry is the index of a segment's parent in the level before. The array is empty for the roots."""


class SegmentTree:
    """The tree covers the whole batch, as one rank of the CP group sees it. It stays on the host."""

    def __init__(self, branches: Sequence[Branch], cp_ranks: Ints, cp_rank: int, counts: Sequence[int]) -> None:
        self.branches, self.cp_rank = branches, cp_rank
        self.cp_ranks = cp_ranks
        """Each entry is the CP rank that holds one token."""
        self.counts = tuple(counts)
        """Each entry is the number of tokens that one CP rank sends to the others."""

    @classmethod
    def of(cls, batch: Batch, cp_ranks: Ints, cp_rank: int, cp: int) -> "SegmentTree":
        ends = [sample.span_ends for sample in batch.samples]
        branches = list(map(Branch, batch.paths, np.diff(batch.cu_seqlens).tolist(), ends))
        padding = np.flatnonzero(batch.padding_mask)
        breaks = np.flatnonzero((np.diff(padding) != 1) | (padding[1:] % _PADDING_RUN == 0)) + 1
        branches += [Branch(run, len(run), np.zeros_like(run)) for run in np.split(padding, breaks)]
        in_order = sorted((branch for branch in branches if branch.own), key=lambda branch: branch.start)
        return cls(in_order, cp_ranks, cp_rank, np.bincount(cp_ranks, minlength=cp).tolist())

    def dummy(self, tokens: int) -> "SegmentTree":
        """Return a dummy batch's tree: one short branch, whose messages are padded to the real sizes."""
        branch = Branch(np.arange(tokens), tokens, np.zeros(tokens, dtype=np.int64))
        return SegmentTree([branch], np.full(tokens, self.cp_rank), self.cp_rank, self.counts)

    def __len__(self) -> int:
        return len(self.cp_ranks)

    @functools.cached_property
    def segments(self) -> Segments:
        forks = {b.start: int(b.path[-b.own - 1]) if b.own < len(b.path) else -1 for b in self.branches}
        starts = np.array(sorted({*forks, *(token + 1 for token in forks.values() if token >= 0)} - {len(self)}))
        before = [forks.get(start, start - 1) for start in starts.tolist()]
        parents, depths = np.searchsorted(starts, before, side="right") - 1, np.zeros_like(starts)
        for at, parent in enumerate(parents.tolist()):
            depths[at] = 0 if parent < 0 else depths[parent] + 1
        return Segments(starts, np.diff(starts, append=len(self)), parents, depths)

    def levels(self) -> tuple[Ints, list[Level]]:
        """Return the token indices sorted by their segment's depth, and the levels that make up that order."""
        starts, lengths, parents, depths = self.segments
        place, levels = np.zeros_like(starts), []
        for depth in range(depths.max() + 1):
            members = np.flatnonzero(depths == depth)
            place[members] = np.arange(len(members))
            levels.append(Level(lengths[members].tolist(), place[parents[members if depth else members[:0]]]))
        return np.argsort(np.repeat(depths, lengths), kind="stable"), levels

    def with_predecessors(self, reach: int) -> tuple[Ints, Ints]:
        """Return a sequence in which each branch's own tokens follow their `reach` predecessors, with -1 for none.

        Also return each token's own index in that sequence. For the module's example and a reach of 1, the two are
        [-1 0 1 2, 1 3, -1 4] and [1 2 3 5 7].
        """
        runs, places = [], []
        for number, branch in enumerate(self.branches, start=1):
            run = branch.path[-branch.own - reach :]
            runs.append(np.pad(run, (branch.own + reach - len(run), 0), constant_values=-1))
            places.append(branch.path[-branch.own :] + number * reach)
        return np.concatenate(runs), np.concatenate(places)
