"""Which records make each optimizer step. Every rank derives the same steps, without communication."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from app.batching.packing import in_order, pack
from app.config import DEFAULT_BATCH_SIZE, DEFAULT_ROW_TOKENS, Config, Layout, TrainConfig
from app.data.corpus import Corpus

Row = tuple[int, ...]


@dataclass(frozen=True)
class Position:
    """A place in the data, between two steps."""

    epoch: int = 1
    steps: int = 0
    """Taken in this epoch."""


@dataclass(frozen=True)
class Step:
    epoch: int
    records: tuple[int, ...]
    samples: tuple[int, ...]
    rows: tuple[Row, ...] = ()
    """The samples row by row, where the epoch was packed ahead."""
    row_tokens: int | None = None
    after: Position = Position()
    """Where a run goes on once it has taken this step."""


@dataclass(frozen=True)
class BatchSettings:
    """All that decides a step's records, apart from the data."""

    records: int = DEFAULT_BATCH_SIZE
    tokens: int | None = None
    row_tokens: int | None = None
    shuffle: bool = True
    seed: int = 0

    @classmethod
    def of(cls, config: Config) -> "BatchSettings":
        train = config.train
        row = train.row_tokens
        if row is None and train.batch_tokens is not None:
            if config.collator.layout is Layout.packed:
                row = config.collator.max_tokens
            elif (
                train.shuffle
                and train.batch_tokens % DEFAULT_ROW_TOKENS == 0
                and config.dataset.max_length <= DEFAULT_ROW_TOKENS
            ):
                row = DEFAULT_ROW_TOKENS  # the steps of `packed` at its default, whatever max_tokens is here
        return cls(train.batch_size or DEFAULT_BATCH_SIZE, train.batch_tokens, row, train.shuffle, train.seed)


def epoch_steps(corpus: Corpus, settings: BatchSettings, epoch: int) -> list[Step]:
    """The steps of one epoch, which is counted from 1. The last may be short."""
    rng = np.random.default_rng([settings.seed, epoch])
    drawn = corpus.epoch_records(epoch)
    records: list[int] = (rng.permutation(drawn) if settings.shuffle else drawn).tolist()

    def step(members: Sequence[int], rows: Sequence[Row] = ()) -> Step:
        samples = tuple(sample for record in members for sample in corpus.samples_of(record))
        return Step(epoch, tuple(members), samples, tuple(rows), settings.row_tokens)

    if settings.tokens is None:
        return [step(records[at : at + settings.records]) for at in range(0, len(records), settings.records)]
    if settings.row_tokens is None:
        runs = in_order(corpus.record_lengths[records].tolist(), settings.tokens)
        return [step([records[index] for index in run]) for run in runs]

    bundles = _pack_ahead(corpus, records, settings.row_tokens)
    if settings.shuffle:
        bundles = [bundles[index] for index in rng.permutation(len(bundles))]
    runs = in_order((len(rows) for _, rows in bundles), settings.tokens // settings.row_tokens)
    return [
        step([record for at in run for record in bundles[at][0]], [row for at in run for row in bundles[at][1]])
        for run in runs
    ]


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


def all_steps(corpus: Corpus, settings: BatchSettings, start: Position | None = None) -> Iterator[Step]:
    """Steps without end, epoch after epoch. Those before `start` are not gone through."""
    start = start or Position()
    for epoch in itertools.count(start.epoch):
        taken = start.steps if epoch == start.epoch else 0
        for number, step in enumerate(epoch_steps(corpus, settings, epoch)[taken:], start=taken + 1):
            yield replace(step, after=Position(epoch, number))


def count_steps(corpus: Corpus, settings: BatchSettings, train: TrainConfig) -> int:
    if train.max_steps is not None:
        return train.max_steps
    return sum(len(epoch_steps(corpus, settings, epoch + 1)) for epoch in range(train.epochs))
