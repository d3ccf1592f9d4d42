"""The sampler decides which records make each optimizer step. Every rank derives the same steps, without communication.

A checkpoint holds only a `Position`. A change to the packing or to the order of random draws here would make a
resumed run repeat or skip records, so tests/releases pins the order of steps.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from threading import Event
from typing import Any

import numpy as np
from numpy.typing import NDArray

from app.arithmetic import ceil_div, round_up
from app.background import one_ahead
from app.batching.packing import in_order, pack
from app.config.batches import BatchSettings, RunLength
from app.data.corpus import Corpus
from app.data.stream import Stream
from app.progress import ProgressBar

Row = tuple[int, ...]
# A step's records, and its samples row by row where they were packed ahead.
Members = tuple[Iterable[int], Sequence[Row]]

# An epoch of more than _WHOLE_EPOCH records is arranged in windows of _WINDOW records, one at a time.
_WHOLE_EPOCH, _WINDOW = 2**20, 2**16


@dataclass(frozen=True)
class Position:
    """A position is a point in the data, between two optimizer steps."""

    epoch: int = 1
    window: int = 0
    """An epoch's records are arranged in numbered windows. In a stream, each buffer is a window."""
    steps: int = 0
    """This many steps have been taken from the current window."""
    cursors: Sequence[Sequence[Any]] = ()
    """A stream fills the current buffer again from these cursors."""


@dataclass(frozen=True)
class Step:
    corpus: Corpus = field(compare=False, repr=False)
    """`records` and `samples` are indices into this corpus."""
    records: tuple[int, ...]
    samples: tuple[int, ...]
    rows: tuple[Row, ...] = ()
    """If the epoch was packed ahead, each row lists the samples that were packed together."""
    row_tokens: int | None = None
    multiple: int = 1
    """The number of rows in a padded batch should be a multiple of this."""
    after: Position = Position()
    """A run resumes from this position once it has taken the step."""
    ends_epoch: bool = False
    """This is true of an epoch's last step. A stream has none."""

    @property
    def units(self) -> tuple[int, ...]:
        """Return what a collator assigns: each sample or, since a group's loss needs it whole, each group's first."""
        return self.samples[:: self.corpus.group_size]


def all_steps(data: Corpus | Stream, settings: BatchSettings, start: Position | None = None) -> Iterator[Step]:
    """Yield steps without end from `start`, without replaying the steps before it."""
    start = start or Position()
    if isinstance(data, Stream):
        yield from _streamed_steps(data, settings, start)
        return
    yield from epoch_steps(data, settings, start.epoch, start.window, start.steps)
    for epoch in itertools.count(start.epoch + 1):
        yield from epoch_steps(data, settings, epoch)


def epoch_steps(corpus: Corpus, settings: BatchSettings, epoch: int, window: int = 0, taken: int = 0) -> Iterator[Step]:
    """Yield an epoch's steps, skipping `taken` steps of `window`. Epochs count from 1. The last step may be short."""
    for number, arranged, is_last in _windows(corpus, settings, epoch, window):
        at = Position(epoch, number, taken if number == window else 0)
        yield from _steps(corpus, arranged, settings, at, ends_epoch=is_last)


def count_steps(data: Corpus | Stream, settings: BatchSettings, length: RunLength) -> int:
    """A part of an epoch takes that share of the epoch's steps, rounded up."""
    if length.max_steps is not None:
        return length.max_steps
    assert isinstance(data, Corpus), "a stream needs train.max_steps"
    if settings.tokens is None:
        return math.ceil(length.epochs * ceil_div(sum(data.shares()), settings.records))
    begun = math.ceil(length.epochs)
    with ProgressBar("Counting the steps of epoch", begun, transient=True) as progress:
        *whole, last = (
            sum(len(arranged) for _, arranged, _ in _windows(data, settings, epoch, 0))
            for epoch in progress.over(range(1, begun + 1))
        )
    return sum(whole) + math.ceil((length.epochs - len(whole)) * last)


def _window_size(settings: BatchSettings, at_least: int) -> int:
    """Return a window's size in records, rounded up so that it does not end in a short step, where that is known."""
    return round_up(at_least, settings.records if settings.tokens is None else settings.multiple)


def _windows(
    corpus: Corpus, settings: BatchSettings, epoch: int, first: int
) -> Iterator[tuple[int, list[Members], bool]]:
    """Yield each window's number, its steps and whether it is the epoch's last, starting at window `first`."""
    rng = np.random.default_rng([settings.seed, epoch])
    records = corpus.epoch_records(epoch)
    records = rng.permutation(records) if settings.shuffle else records
    usual_size = _WINDOW if len(records) > _WHOLE_EPOCH else len(records)
    size = _window_size(settings, settings.bucket_records or usual_size)
    count = ceil_div(len(records), size)
    for number in range(first, count):
        own_rng = np.random.default_rng([settings.seed, epoch, number]) if number else rng
        arranged = _arrange(corpus, records[number * size : (number + 1) * size], settings, own_rng)
        yield number, arranged, number == count - 1


def _streamed_steps(stream: Stream, settings: BatchSettings, start: Position) -> Iterator[Step]:
    """Yield a stream's steps. Each buffer is shuffled whole, so a position holds its cursors and the steps taken."""
    abandoned, size = Event(), _window_size(settings, stream.shuffle_buffer)
    buffers = stream.buffers(size, settings.seed if settings.shuffle else None, start.cursors, abandoned)
    for number, buffer in enumerate(one_ahead(buffers, abandoned), start=start.window):
        rng, count = np.random.default_rng([settings.seed, number]), len(buffer.corpus)
        records = rng.permutation(count) if settings.shuffle else np.arange(count)
        bucket = _window_size(settings, settings.bucket_records or count)
        arranged = [
            members
            for at in range(0, count, bucket)
            for members in _arrange(buffer.corpus, records[at : at + bucket], settings, rng)
        ]
        taken = start.steps if number == start.window else 0
        yield from _steps(buffer.corpus, arranged, settings, Position(buffer.epoch, number, taken, buffer.cursors))


def _steps(
    corpus: Corpus, arranged: list[Members], settings: BatchSettings, at: Position, ends_epoch: bool = False
) -> Iterator[Step]:
    corpus = corpus.in_epoch(at.epoch)
    for taken, (members, rows) in enumerate(arranged[at.steps :], start=at.steps + 1):
        records = tuple(map(int, members))
        samples = tuple(sample for record in records for sample in corpus.samples_of(record))
        after = Position(at.epoch, at.window, taken, at.cursors)
        row_tokens = settings.row_tokens if rows else None
        is_last = ends_epoch and taken == len(arranged)
        yield Step(corpus, records, samples, tuple(rows), row_tokens, settings.multiple, after, is_last)


def _arrange(corpus: Corpus, records: NDArray[Any], settings: BatchSettings, rng: np.random.Generator) -> list[Members]:
    """Divide a window's records into steps."""
    runs: Sequence[Any]
    if settings.tokens is None:
        runs = [slice(at, at + settings.records) for at in range(0, len(records), settings.records)]
    elif settings.bucket_records is not None:
        runs = _buckets(corpus.record_lengths[records], settings.tokens, settings.multiple)
        runs = [runs[index] for index in rng.permutation(len(runs))] if settings.shuffle else runs
    elif settings.row_tokens is None or corpus.longest > settings.row_tokens:
        runs = in_order(corpus.record_lengths[records].tolist(), settings.tokens)
    else:
        bundles = _pack_ahead(corpus, records.tolist(), settings.row_tokens)
        if settings.shuffle:
            bundles = [bundles[index] for index in rng.permutation(len(bundles))]
        runs = in_order((len(rows) for _, rows in bundles), settings.tokens // settings.row_tokens)
        return [
            ([record for at in run for record in bundles[at][0]], [row for at in run for row in bundles[at][1]])
            for run in runs
        ]
    return [(records[run], ()) for run in runs]


def _buckets(lengths: NDArray[np.int64], budget: int, multiple: int) -> list[NDArray[np.intp]]:
    """Group records into steps, longest first, with as many in each as fit the budget when padded to the longest."""
    order, buckets, start = np.argsort(-lengths, kind="stable"), [], 0
    while start < len(order):
        count = max(budget // (int(lengths[order[start]]) * multiple), 1) * multiple
        buckets.append(order[start : start + count])
        start += count
    return buckets


def _pack_ahead(corpus: Corpus, records: list[int], capacity: int) -> list[tuple[list[int], list[Row]]]:
    """Pack records into bundles of (records, rows). A bundle has one row, unless a record needs several."""
    lengths = corpus.lengths
    sizes: list[int] = corpus.record_lengths[records].tolist()
    own_rows: dict[int, list[Row]] = {}
    for index, size in enumerate(sizes):
        if size > capacity:
            # A record stays in one step. Its last row may take in other records; the rest go along.
            samples = corpus.samples_of(records[index])
            rows = [tuple(samples[at] for at in row) for row in pack(lengths[samples].tolist(), capacity)]
            own_rows[index] = rows
            sizes[index] = int(lengths[list(rows[-1])].sum())

    bundles = []
    for members in sorted(sorted(members) for members in pack(sizes, capacity)):
        parts = [own_rows.get(index) or [tuple(corpus.samples_of(records[index]))] for index in members]
        shared = tuple(sample for rows in parts for sample in rows[-1])
        bundles.append(([records[at] for at in members], [shared, *(r for rows in parts for r in rows[:-1])]))
    return bundles
