"""One rank's share of a batch: its tokens, its targets and its attention plan."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from app.batching.collators import Batch
from app.batching.costs import Costs
from app.batching.owners import owners
from app.batching.prefixes import Ints

# Padding attends only within runs of this length, so that a long tail costs little.
_PADDING_RUN = 64


@dataclass(frozen=True)
class Exchange:
    """The keys and values that this rank sends to each rank of its CP group, and how many it gets from each."""

    send_index: Tensor
    send_counts: tuple[int, ...]
    receive_counts: tuple[int, ...]


@dataclass(frozen=True)
class Call:
    """Some of a plan's segments, for a kernel that takes only one kind at a time."""

    queries: Tensor
    keys: Tensor
    """Places among the plan's gathered keys."""
    cu_queries: Tensor
    cu_keys: Tensor


@dataclass(frozen=True)
class AttentionPlan:
    """Segments that tile the rank's flattened tokens.

    A segment is a run of queries and the ordered keys that they see. Its last query sees all of its
    keys, the one before sees one fewer, and so on. In a bidirectional span, every query sees them all.
    """

    query_lengths: tuple[int, ...]
    key_lengths: tuple[int, ...]
    cu_queries: Tensor
    cu_keys: Tensor
    key_index: Tensor | None
    """Each segment's keys in turn, as places among the rank's own tokens followed by those that it receives.
    None where a segment's keys are its own queries."""
    exchange: Exchange | None
    """None where no rank of the CP group needs another's keys."""
    ahead: tuple[int | None, ...]
    """For a segment in a span, how many of its keys come after its last query. None for a causal one."""
    causal: Call | None = None
    bidirectional: Call | None = None
    """These two are set where the plan has spans, and segments of that kind."""


@dataclass(frozen=True)
class Targets:
    """The token that each listed position predicts, and the sample (by place in the batch) that it is for."""

    positions: Tensor
    tokens: Tensor
    samples: Tensor


@dataclass(frozen=True)
class MicroBatch:
    input_ids: Tensor  # [rows, width], as are the next three
    position_ids: Tensor
    padding_mask: Tensor
    uses: Tensor
    """How many samples hold each token: 0 on padding, and more than 1 in a shared prefix."""
    targets: Targets
    plan: AttentionPlan
    sample_ids: tuple[int, ...] = ()

    def to(self, device: torch.device) -> "MicroBatch":
        return moved(self, device)


def moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor):
        # From pageable memory, a copy would make the host wait for the GPU.
        return (value.pin_memory() if device.type == "cuda" else value).to(device, non_blocking=True)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{f.name: moved(getattr(value, f.name), device) for f in fields(value)})
    return value


def shard(batch: Batch, cp_rank: int, cp: int, costs: Costs) -> MicroBatch:
    owner = owners(batch, cp, costs)
    held, rows = np.flatnonzero(owner == cp_rank), len(batch.input_ids)

    def local(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.ravel()[held].reshape(rows, -1))

    return MicroBatch(
        input_ids=local(batch.input_ids),
        position_ids=local(batch.position_ids),
        padding_mask=local(batch.padding_mask),
        uses=local(np.bincount(np.concatenate([held[:0], *batch.paths]), minlength=len(owner))),
        targets=_targets(batch, owner, cp_rank),
        plan=_plan(batch, owner, cp_rank, cp),
        sample_ids=batch.sample_ids,
    )


def _targets(batch: Batch, owner: Ints, cp_rank: int) -> Targets:
    """The one next-token shift, made on whole samples so that no chunk's edge loses a target."""
    found = [np.empty((3, 0), dtype=np.int64)]
    for number, (sample, path) in enumerate(zip(batch.samples, batch.paths, strict=True)):
        trained = np.flatnonzero(sample.supervised)
        found.append(np.stack([path[trained - 1], sample.input_ids[trained], np.full(len(trained), number)]))
    places, tokens, samples = np.concatenate(found, axis=1)
    mine, local_place = owner[places] == cp_rank, np.cumsum(owner == cp_rank) - 1
    return Targets(*(torch.from_numpy(values[mine]) for values in (local_place[places], tokens, samples)))


def _strands(batch: Batch) -> list[tuple[Ints, int, Ints]]:
    """Paths, each with how many of its last tokens are its own, and its span ends. In turn they tile the batch."""
    ends = [sample.span_ends for sample in batch.samples]
    strands = list(zip(batch.paths, np.diff(batch.cu_seqlens).tolist(), ends, strict=True))
    padding = np.flatnonzero(batch.padding_mask)
    breaks = np.flatnonzero((np.diff(padding) != 1) | (padding[1:] % _PADDING_RUN == 0)) + 1
    strands += [(run, len(run), np.zeros_like(run)) for run in np.split(padding, breaks)]
    return sorted((strand for strand in strands if strand[1]), key=lambda strand: strand[0][-1])


def _plan(batch: Batch, owner: Ints, cp_rank: int, cp: int) -> AttentionPlan:
    query_lengths, paths = [], []
    ahead: list[int | None] = []
    needs = np.zeros((cp, len(owner)), dtype=np.bool_)  # by rank and place
    for path, own, span_ends in _strands(batch):
        first = len(path) - own
        holders = owner[path[first:]]
        changes = np.flatnonzero(np.diff(holders) | np.diff(span_ends[first:])) + 1
        for start, end in itertools.pairwise([0, *changes.tolist(), own]):
            span_end = int(span_ends[first + start])
            needs[holders[start], path[: span_end or first + end]] = True
            if holders[start] == cp_rank:
                query_lengths.append(end - start)
                paths.append(path[: span_end or first + end])
                ahead.append(span_end - first - end if span_end else None)

    held = np.flatnonzero(owner == cp_rank)
    needs[owner, np.arange(len(owner))] = False
    received = [np.flatnonzero(needs[cp_rank] & (owner == rank)) for rank in range(cp)]
    exchange = None
    if needs.any():
        sent = [np.flatnonzero(needs[rank, held]) for rank in range(cp)]
        exchange = Exchange(torch.from_numpy(np.concatenate(sent)), tuple(map(len, sent)), tuple(map(len, received)))

    key_lengths, key_index = [len(path) for path in paths], None
    if exchange is not None or key_lengths != query_lengths:
        at_hand, local_place = np.concatenate([held, *received]), np.zeros_like(owner)
        local_place[at_hand] = np.arange(len(at_hand))
        key_index = torch.from_numpy(local_place[np.concatenate(paths)])
    causal = np.array([keys is None for keys in ahead])
    calls = [] if causal.all() else [_call(chosen, query_lengths, key_lengths) for chosen in (causal, ~causal)]
    offsets = _offsets(query_lengths), _offsets(key_lengths)
    return AttentionPlan(tuple(query_lengths), tuple(key_lengths), *offsets, key_index, exchange, tuple(ahead), *calls)


def _call(chosen: NDArray[np.bool_], query_lengths: list[int], key_lengths: list[int]) -> Call | None:
    if not chosen.any():
        return None
    places = (torch.from_numpy(np.flatnonzero(np.repeat(chosen, lengths))) for lengths in (query_lengths, key_lengths))
    return Call(*places, *(_offsets(itertools.compress(lengths, chosen)) for lengths in (query_lengths, key_lengths)))


def _offsets(lengths: Iterable[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
