"""An attention plan says which keys each of a rank's queries sees, and which keys CP ranks send each other."""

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
    """An exchange lists the keys and values that this rank sends to each CP rank, and how many it gets from each."""

    send_index: Tensor
    send_counts: tuple[int, ...]
    receive_counts: tuple[int, ...]


@dataclass(frozen=True)
class Segment:
    """A segment is a run of queries, with the ordered keys that they see.

    The last query sees all of the keys, the one before sees one fewer, and so on. In a bidirectional span,
    every query sees them all.
    """

    queries: slice
    keys: Tensor
    """The indices count through the rank's own tokens, and then through the tokens that it receives."""
    ahead: int | None
    """In a bidirectional span, this many keys come after the last query. A causal segment has None."""


@dataclass(frozen=True)
class Call:
    """One call of a variable-length kernel takes several segments, which are all causal or all bidirectional."""

    queries: Tensor | slice
    key_runs: tuple[slice, ...]
    """The call's keys are these slices of the plan's `key_index`."""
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
    """A plan tiles the rank's flattened tokens with segments, and offers them both singly and grouped into calls.

    Samples `a b c` and `a b d` are laid out as `a b c d`. The first segment has queries 0 to 2 and keys
    [0, 1, 2]. The second has query 3 and keys [0, 1, 3].
    """

    query_lengths: tuple[int, ...]
    key_starts: tuple[int, ...]
    key_lengths: tuple[int, ...]
    ahead: tuple[int | None, ...]
    key_index: Tensor
    """A segment's keys are a slice of this. All spans of a sample, maybe thousands, use prefixes of one list."""
    calls: tuple[Call, ...]
    exchange: Exchange | None
    """The exchange is None if no rank of the CP group needs another's keys."""

    @classmethod
    def of(
        cls,
        query_lengths: Sequence[int],
        key_index: Ints,
        key_runs: Sequence[slice],
        ahead: Sequence[int | None],
        exchange: Exchange | None,
    ) -> "AttentionPlan":
        """Build a plan. `query_lengths`, `key_runs` and `ahead` each have one entry per segment."""
        index, calls = torch.from_numpy(key_index), tuple(_calls(query_lengths, key_runs, ahead))
        starts, lengths = tuple(run.start for run in key_runs), tuple(run.stop - run.start for run in key_runs)
        return cls(tuple(query_lengths), starts, lengths, tuple(ahead), index, calls, exchange)

    @functools.cached_property
    def self_contained(self) -> bool:
        """Return whether every segment is causal and attends only to its own tokens, so that no keys need gathering."""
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
    """Build the attention plan of one CP rank.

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
        reach, key_counts = {}, []  # the number of keys that each rank sees, and that each local segment sees
        for start, end in itertools.pairwise([0, *changes.tolist(), own]):
            span_end, holder = int(span_ends[shared + start]), int(holders[start])
            reach[holder] = span_end or shared + end
            if holder == cp_rank:
                query_lengths.append(end - start)
                key_counts.append(reach[holder])
                ahead.append(span_end - shared - end if span_end else None)
        for holder, count in reach.items():
            needs[holder, path[:count]] = True
        # A causal sample has few segments. Each gets its own key list, so that a call's keys are contiguous.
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
    """Return the most keys that one call gathers on a rank with this many tokens, unless a single segment has more."""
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
            key_runs = _joined(keys[at] for at in members)
            yield Call(queries, key_runs, sum(own_queries), *offsets, max(own_queries), max(own_keys), causal)


def _joined(runs: Iterable[slice]) -> tuple[slice, ...]:
    joined: list[slice] = []
    for run in runs:
        joined.append(slice(joined.pop().start, run.stop) if joined and joined[-1].stop == run.start else run)
    return tuple(joined)


def _offsets(lengths: Iterable[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
