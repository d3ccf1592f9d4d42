"""Which keys each of a rank's queries sees, and which keys the ranks of a CP group send each other."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from app.batching.packing import in_order
from app.batching.prefix_tree import Ints
from app.batching.segments import SegmentTree

# A kernel call gathers at most this many keys, or twice the rank's tokens if that is more. Samples that share a
# prefix each gather its keys, so without a limit their copies could take far more memory than the tokens do.
_GATHERED_KEYS = 2**14


@dataclass(frozen=True)
class Exchange:
    """The keys and values that this rank sends to each rank of its CP group, and how many it gets from each."""

    send_index: Tensor
    send_counts: tuple[int, ...]
    receive_counts: tuple[int, ...]


@dataclass(frozen=True)
class Segment:
    """A run of queries and the ordered keys that they see.

    The last query sees all of the keys, the one before sees one fewer, and so on. In a bidirectional span,
    every query sees them all.
    """

    queries: slice
    keys: Tensor
    """Indices into the rank's own tokens followed by those that it receives."""
    ahead: int | None
    """In a span, how many of the keys come after the last query. None for a causal segment."""


@dataclass(frozen=True)
class Call:
    """Segments of one kind, for one call of a variable-length kernel."""

    queries: Tensor | slice
    key_runs: tuple[slice, ...]
    """Of the plan's `key_index`."""
    query_count: int
    cu_queries: Tensor
    cu_keys: Tensor
    max_queries: int
    max_keys: int
    causal: bool

    @property
    def key_count(self) -> int:
        return sum(run.stop - run.start for run in self.key_runs)


@dataclass(frozen=True)
class AttentionPlan:
    """Segments that tile the rank's flattened tokens, one at a time and grouped into calls.

    Samples `a b c` and `a b d` are laid out as `a b c d`. The first segment has queries 0 to 2 and keys
    [0, 1, 2]. The second has query 3 and keys [0, 1, 3].
    """

    query_lengths: tuple[int, ...]
    key_starts: tuple[int, ...]
    key_lengths: tuple[int, ...]
    ahead: tuple[int | None, ...]
    key_index: Tensor
    """Each segment's keys are a run of this. A sample's thousands of spans share one list, and take its beginnings."""
    calls: tuple[Call, ...]
    exchange: Exchange | None
    """None where no rank of the CP group needs another's keys."""

    @classmethod
    def of(
        cls,
        query_lengths: Sequence[int],
        key_index: Ints,
        key_runs: Sequence[slice],
        ahead: Sequence[int | None],
        exchange: Exchange | None,
    ) -> "AttentionPlan":
        """The three sequences have an entry for each segment."""
        index, calls = torch.from_numpy(key_index), tuple(_calls(query_lengths, key_runs, ahead))
        starts, lengths = tuple(run.start for run in key_runs), tuple(run.stop - run.start for run in key_runs)
        return cls(tuple(query_lengths), starts, lengths, tuple(ahead), index, calls, exchange)

    @functools.cached_property
    def self_contained(self) -> bool:
        """Whether every segment is causal and has its own queries for keys, so that nothing needs gathering."""
        causal = all(ahead is None for ahead in self.ahead)
        return causal and self.exchange is None and self.key_lengths == self.query_lengths

    def segments(self) -> list[Segment]:
        queries = itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(self.query_lengths)]))
        keys = map(functools.partial(self.key_index.narrow, 0), self.key_starts, self.key_lengths)
        return list(map(Segment, queries, keys, self.ahead))

    def keys_of(self, block: Segment | Call) -> Tensor:
        if isinstance(block, Segment):
            return block.keys
        runs = [self.key_index[run] for run in block.key_runs]
        return runs[0] if len(runs) == 1 else torch.cat(runs)


def plan_attention(tree: SegmentTree) -> AttentionPlan:
    """One rank's plan.

    A sample gives a segment for each run of its tokens that one rank holds. Its keys are the sample's tokens through
    the end of the run. Take one sample of 8 tokens, with cp_ranks = [0, 0, 1, 1, 1, 1, 0, 0]. Rank 0 holds tokens
    0, 1, 6, 7 and receives 2, 3, 4, 5, and numbers them 0 to 7 in that order. Its first segment has the queries
    [0, 1] and the keys [0, 1]. Its second has the queries [2, 3] and the keys [0, 1, 4, 5, 6, 7, 2, 3].
    """
    cp_ranks, cp_rank, cp = tree.cp_ranks, tree.cp_rank, len(tree.counts)
    query_lengths, key_lists, key_runs, listed = [], [], [], 0
    ahead: list[int | None] = []
    needs = np.zeros((cp, len(cp_ranks)), dtype=np.bool_)  # by rank and token
    for path, own, span_ends in tree.branches:
        shared = len(path) - own
        holders = cp_ranks[path[shared:]]
        # A segment ends wherever the rank changes, and wherever a bidirectional span begins or ends.
        changes = np.flatnonzero(np.diff(holders) | np.diff(span_ends[shared:])) + 1
        reach, key_counts = {}, []  # how far each rank's queries see, and each of this rank's segments
        for start, end in itertools.pairwise([0, *changes.tolist(), own]):
            span_end, holder = int(span_ends[shared + start]), int(holders[start])
            reach[holder] = span_end or shared + end
            if holder == cp_rank:
                query_lengths.append(end - start)
                key_counts.append(reach[holder])
                ahead.append(span_end - shared - end if span_end else None)
        for holder, count in reach.items():
            needs[holder, path[:count]] = True
        # The few segments of a causal sample each list their keys, so that a call's are one run.
        for counts in [key_counts] if span_ends.any() and key_counts else [[count] for count in key_counts]:
            key_lists.append(path[: counts[-1]])
            key_runs += [slice(listed, listed + count) for count in counts]
            listed += counts[-1]

    needs[cp_ranks, np.arange(len(cp_ranks))] = False  # no rank has to be sent its own tokens
    held = np.flatnonzero(cp_ranks == cp_rank)
    received = [np.flatnonzero(needs[cp_rank] & (cp_ranks == rank)) for rank in range(cp)]
    exchange = None
    if needs.any():
        sent = [np.flatnonzero(needs[rank, held]) for rank in range(cp)]
        exchange = Exchange(torch.from_numpy(np.concatenate(sent)), tuple(map(len, sent)), tuple(map(len, received)))

    available, local_index = np.concatenate([held, *received]), np.zeros_like(cp_ranks)
    local_index[available] = np.arange(len(available))
    return AttentionPlan.of(query_lengths, local_index[np.concatenate(key_lists)], key_runs, ahead, exchange)


def gather_limit(tokens: int) -> int:
    """The most keys that one call gathers on a rank with this many tokens, unless a single segment has more."""
    return max(2 * tokens, _GATHERED_KEYS)


def _calls(query_lengths: Sequence[int], keys: Sequence[slice], ahead: Sequence[int | None]) -> Iterator[Call]:
    key_lengths = [run.stop - run.start for run in keys]
    bounds = [0, *itertools.accumulate(query_lengths)]
    for causal in (True, False):
        of_kind = [at for at in range(len(keys)) if (ahead[at] is None) == causal]
        for run in in_order((key_lengths[at] for at in of_kind), gather_limit(bounds[-1])):
            members = [of_kind[at] for at in run]
            queries: Tensor | slice = slice(bounds[members[0]], bounds[members[-1] + 1])
            if members[-1] - members[0] >= len(members):  # segments of the other kind lie between them
                queries = torch.cat([torch.arange(bounds[at], bounds[at + 1]) for at in members])
            own_queries, own_keys = [query_lengths[at] for at in members], [key_lengths[at] for at in members]
            offsets = _offsets(own_queries), _offsets(own_keys)
            yield Call(
                queries,
                _joined(keys[at] for at in members),
                sum(own_queries),
                *offsets,
                max(own_queries),
                max(own_keys),
                causal,
            )


def _joined(runs: Iterable[slice]) -> tuple[slice, ...]:
    joined: list[slice] = []
    for run in runs:
        joined.append(slice(joined.pop().start, run.stop) if joined and joined[-1].stop == run.start else run)
    return tuple(joined)


def _offsets(lengths: Iterable[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
