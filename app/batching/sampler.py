"""Which records make each optimizer step. Every rank derives the same steps, without communication.

A checkpoint holds only a `Position`. A change to the packing or to the order of random draws here would make a
resumed run repeat or skip records, so tests/releases pins the order of steps.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from threading import Event
from typing import Any

import numpy as np
from numpy.typing import NDArray

from app.arithmetic import ceil_div, round_up
from app.batching.packing import in_order, pack
from app.config.batches import BatchSettings, RunLength
from app.data.corpus import Corpus
from app.data.stream import Stream
from app.prefetch import one_ahead
from app.progress import ProgressBar

Row = tuple[int, ...]
# A step's records, and its samples row by row where they were packed ahead.
Members = tuple[Iterable[int], Sequence[Row]]

# An epoch of more than the first number of records is arranged in windows of the second, one at a time.
_WHOLE_EPOCH, _WINDOW = 2**20, 2**16


@dataclass(frozen=True)
class Position:
    """A point in the data, between two steps."""

    epoch: int = 1
    window: int = 0
    """Of the epoch's records or, in a stream, the number of the buffer."""
    steps: int = 0
    """Taken from that window."""
    cursors: Sequence[Sequence[Any]] = ()
    """From which a stream fills that buffer."""


@dataclass(frozen=True)
class Step:
    corpus: Corpus = field(compare=False, repr=False)
    """In which the records and samples are numbered."""
    records: tuple[int, ...]
    samples: tuple[int, ...]
    rows: tuple[Row, ...] = ()
    """The samples row by row, where they were packed ahead."""
    row_tokens: int | None = None
    multiple: int = 1
    """Of the number of rows in a padded batch."""
    after: Position = Position()
    """Where a run goes on once it has taken this step."""

    @property
    def units(self) -> tuple[int, ...]:
        """What a collator assigns: each sample or, since a pair's loss needs both sides, each pair's first sample."""
        return self.samples[::2] if self.corpus.paired else self.samples


def all_steps(data: Corpus | Stream, settings: BatchSettings, start: Position | None = None) -> Iterator[Step]:
    """Steps without end. Those before `start` are not gone through."""
    start = start or Position()
    if isinstance(data, Stream):
        yield from _streamed_steps(data, settings, start)
        return
    yield from epoch_steps(data, settings, start.epoch, start.window, start.steps)
    for epoch in itertools.count(start.epoch + 1):
        yield from epoch_steps(data, settings, epoch)


def epoch_steps(corpus: Corpus, settings: BatchSettings, epoch: int, window: int = 0, taken: int = 0) -> Iterator[Step]:
    """The steps of one epoch, which is counted from 1, after some that are `taken` already. The last may be short."""
    for number, arranged in _windows(corpus, settings, epoch, window):
        yield from _steps(corpus, arranged, settings, Position(epoch, number, taken if number == window else 0))


def count_steps(data: Corpus | Stream, settings: BatchSettings, length: RunLength) -> int:
    if length.max_steps is not None:
        return length.max_steps
    assert isinstance(data, Corpus), "a stream needs train.max_steps"
    if settings.tokens is None:
        return length.epochs * ceil_div(sum(data.shares()), settings.records)
    with ProgressBar("Counting the steps of epoch", length.epochs, passing=True) as progress:
        epochs = progress.over(range(1, length.epochs + 1))
        return sum(len(arranged) for epoch in epochs for _, arranged in _windows(data, settings, epoch, 0))


def _window_size(settings: BatchSettings, at_least: int) -> int:
    """In records, rounded up so that the window does not end in a short step, where that can be known."""
    return round_up(at_least, settings.records if settings.tokens is None else settings.multiple)


def _windows(corpus: Corpus, settings: BatchSettings, epoch: int, first: int) -> Iterator[tuple[int, list[Members]]]:
    """From window number `first` on, each with its steps."""
    rng = np.random.default_rng([settings.seed, epoch])
    records = corpus.epoch_records(epoch)
    records = rng.permutation(records) if settings.shuffle else records
    usual_size = _WINDOW if len(records) > _WHOLE_EPOCH else len(records)
    size = _window_size(settings, settings.bucket_records or usual_size)
    for number in range(first, ceil_div(len(records), size)):
        own_rng = np.random.default_rng([settings.seed, epoch, number]) if number else rng
        yield number, _arrange(corpus, records[number * size : (number + 1) * size], settings, own_rng)


def _streamed_steps(stream: Stream, settings: BatchSettings, start: Position) -> Iterator[Step]:
    """A buffer is shuffled whole, so a position is where it was filled from, and how many steps it has given."""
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


def _steps(corpus: Corpus, arranged: list[Members], settings: BatchSettings, at: Position) -> Iterator[Step]:
    corpus = corpus.in_epoch(at.epoch)
    for taken, (members, rows) in enumerate(arranged[at.steps :], start=at.steps + 1):
        records = tuple(map(int, members))
        samples = tuple(sample for record in records for sample in corpus.samples_of(record))
        after = Position(at.epoch, at.window, taken, at.cursors)
        yield Step(corpus, records, samples, tuple(rows), settings.row_tokens, settings.multiple, after)


def _arrange(corpus: Corpus, records: NDArray[Any], settings: BatchSettings, rng: np.random.Generator) -> list[Members]:
    """A window's records as steps."""
    runs: Sequence[Any]
    if settings.tokens is None:
        runs = [slice(at, at + settings.records) for at in range(0, len(records), settings.records)]
    elif settings.bucket_records is not None:
        runs = _buckets(corpus.record_lengths[records], settings.tokens, settings.multiple)
        runs = [runs[index] for index in rng.permutation(len(runs))] if settings.shuffle else runs
    elif settings.row_tokens is None:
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
    """Longest first, as many to a step as fit the budget once they are padded to the longest of them."""
    order, buckets, start = np.argsort(-lengths, kind="stable"), [], 0
    while start < len(order):
        count = max(budget // (int(lengths[order[start]]) * multiple), 1) * multiple
        buckets.append(order[start : start + count])
        start += count
    return buckets


def _pack_ahead(corpus: Corpus, records: list[int], capacity: int) -> list[tuple[list[int], list[Row]]]:
    """Bundles of records and their rows. A bundle is one row, unless a record needs several."""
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
