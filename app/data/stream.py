"""A stream tokenizes records as it reads them, a buffer at a time and without end. Every rank reads the same ones."""

import functools
import hashlib
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from threading import Event
from typing import Any, NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from app.config import DatasetConfig
from app.data.corpus import Corpus, Part
from app.data.images.processor import ImageProcessor
from app.data.images.reader import NoProcessor
from app.data.issues import DataIssue, IssueCounts
from app.data.sample import PLAIN_SAMPLES, SampleSpec
from app.data.sources.files import FilePosition, Unreadable
from app.data.sources.rows import Row
from app.data.sources.selection import RowSelector
from app.data.sources.shards import SKIP_FIX, Shard
from app.data.store.chunk import Chunk, Entry, arrays_of
from app.data.store.entries import EntryMaker, NumberedRow
from app.data.store.token_store import Store
from app.data.tokenize.documents import Ids, cut_rows
from app.messages import UserError

# A stream is not read further than this to find a column that a setting names.
SEARCHED_ROWS = 100_000
# This many records are read before the run, for previews and checks.
FIRST_RECORDS = 1000


class Cursor(NamedTuple):
    """A cursor says where reading a source continues. Checkpoints hold it as a list, so the field order is fixed."""

    epoch: int = 1
    shard: str = ""
    """The current shard is known by its sort key in this epoch's order."""
    rows: int = 0
    line: int = 0
    offset: int = 0
    used: int = 0
    """This many records were already taken from the next row, or this many tokens if documents are concatenated."""
    drawn: int = 0
    """This many records have been taken from the source so far, over all epochs."""


@dataclass(frozen=True)
class StreamSource:
    name: str
    config: DatasetConfig
    shards: Sequence[Shard]
    skipped: int
    """This many rows at the start of the first shard are held out."""
    weight: float | None

    @property
    def files(self) -> list[str]:
        return [shard.location for shard in self.shards]

    def rows(self, shard: int, start: FilePosition, counts: IssueCounts) -> Iterator[tuple[Row, FilePosition]]:
        """Yield each row of one shard, with the position after that row."""
        try:
            yield from self.shards[shard].rows(self.config, start)
        except Unreadable as error:
            if not self.config.skip_missing_shards:
                raise UserError(f"{str(error).rstrip('.')}. {SKIP_FIX}") from None
            counts.add(DataIssue.MISSING_SHARD.name, 1, self.shards[shard].location)

    def first_rows(self) -> Iterator[tuple[int, Row]]:
        """Return the first rows, which are searched for named columns, each with its shard's index."""
        shards = range(len(self.shards))
        rows = ((shard, row) for shard in shards for row, _ in self.rows(shard, FilePosition(), IssueCounts()))
        return itertools.islice(rows, SEARCHED_ROWS)

    def require_filtered_columns(self) -> None:
        RowSelector(self.config, self.files).find_columns(self.first_rows())


@dataclass(frozen=True)
class Buffer:
    corpus: Corpus
    epoch: int
    """Sources repeat independently. This is the lowest of their epochs."""
    cursors: tuple[Cursor, ...]
    """Reading from these cursors fills the same buffer again."""


@dataclass
class Stream:
    """A stream's size, stop tokens and largest token id are not known until it has been read."""

    sources: Sequence[StreamSource]
    tokenizer: PreTrainedTokenizerBase
    known_stops: Collection[int]
    """The model already stops generating on these tokens."""
    spec: SampleSpec = PLAIN_SAMPLES
    processor: ImageProcessor | NoProcessor = NoProcessor.TEXT_MODEL
    requires_written_calls: bool = False
    """If true, a buffer is refused if the chat template drops any of its tool calls."""

    @property
    def longest(self) -> int:
        return max(source.config.length_limit for source in self.sources)

    @property
    def shuffle_buffer(self) -> int:
        return self.sources[0].config.shuffle_buffer

    @functools.cached_property
    def first_records(self) -> Corpus:
        return next(self.buffers(min(self.shuffle_buffer, FIRST_RECORDS), seed=None)).corpus

    @property
    def images_digest(self) -> str | None:
        """Return a digest of the first records' images, if they have any. Later ones are not known before the run."""
        return self.first_records.digest if self.first_records.has_images else None

    def first_pass(self, name: str | None = None) -> Iterator[Corpus]:
        """Yield the buffers of one unshuffled epoch of each source in turn, or only of the named source."""
        for source in (source for source in self.sources if name in (None, source.name)):
            buffers = replace(self, sources=[source]).buffers(self.shuffle_buffer, seed=None)
            yield from (buffer.corpus for buffer in itertools.takewhile(lambda buffer: buffer.epoch == 1, buffers))

    def buffers(
        self, size: int, seed: int | None, cursors: Sequence[Sequence[Any]] = (), abandoned: Event | None = None
    ) -> Iterator[Buffer]:
        """Yield buffers of `size` records; an epoch's last may be short. With no `seed`, shards come in name order."""
        starts = [Cursor(*cursor) for cursor in cursors] or [Cursor()] * len(self.sources)
        makers = [
            EntryMaker(self.tokenizer, s.config, self.known_stops, s.files, self.spec, self.processor)
            for s in self.sources
        ]
        readers = list(map(_Reader, self.sources, makers, itertools.repeat(seed), starts))
        while True:
            before, count = tuple(reader.cursor for reader in readers), 0
            while count < size:
                if abandoned is not None and abandoned.is_set():
                    return
                if min(readers, key=_Reader.progress).take():
                    count += 1
                elif len(readers) == 1:
                    break  # the epoch ends the buffer, so that no record is in it twice
            if count:
                parts = [reader.hand_over() for reader in readers if reader.entries]
                if self.requires_written_calls:
                    IssueCounts.total(part.store.issue_counts for part in parts).require_written_calls()
                yield Buffer(Corpus(parts, self.spec), min(cursor.epoch for cursor in before), before)


class _Reader:
    def __init__(self, source: StreamSource, maker: EntryMaker, seed: int | None, start: Cursor) -> None:
        self._source, self._maker, self._seed = source, maker, seed
        self.cursor = start
        self.entries: list[Entry] = []
        self._report = Chunk()
        self._epoch = self._records(start)

    def progress(self) -> float:
        """Return a value that is lowest for the source that is furthest behind its blend weight."""
        return (self.cursor.drawn + 0.5) / (self._source.weight or 1)

    def take(self) -> bool:
        """Add one record to `entries` and return True, or start the next epoch and return False."""
        found = next(self._epoch, None)
        if found is None:
            if not self.cursor.shard:
                causes = "".join(f"\n{line}" for line in self._report.issue_counts.explain_emptiness())
                raise UserError(f"A whole pass over {self._source.config.path} gave no record.{causes}")
            self.cursor = Cursor(self.cursor.epoch + 1, drawn=self.cursor.drawn)
            self._epoch = self._records(self.cursor)
            return False
        entry, after = found
        self.entries.append(replace(entry, split_index=len(self.entries)))
        self.cursor = after._replace(drawn=self.cursor.drawn + 1)
        return True

    def hand_over(self) -> Part:
        chunk = replace(self._report, arrays=arrays_of(self.entries))
        self.entries, self._report = [], Chunk()
        return Part(self._source.name, Store.in_memory(chunk), self._source.files, fingerprint="")

    def _records(self, start: Cursor) -> Iterator[tuple[Entry, Cursor]]:
        """Yield the remaining records of an epoch, each with the cursor after it."""
        config, rows = self._source.config, self._tokenized(start)
        if not config.concatenate:
            for entries, at in rows:
                for used in range(at.used, len(entries)):
                    yield entries[used], at._replace(used=used + 1)
            return
        documents = ((_tokens(entries)[at.used :], (entries[0], at)) for entries, at in rows if entries)
        for cut in cut_rows(documents, config.length_limit):
            (first_entry, _), (_, last_at) = cut.first, cut.last
            if entry := self._maker.concatenated(cut.ids, first_entry, self._report.issue_counts):
                yield entry, last_at._replace(used=last_at.used + cut.used)

    def _tokenized(self, start: Cursor) -> Iterator[tuple[list[Entry], Cursor]]:
        """Yield each row's records, with the cursor before that row."""
        source = self._source
        for key, index in sorted((self._key(shard, start.epoch), at) for at, shard in enumerate(source.shards)):
            if key < start.shard:
                continue
            at = start if key == start.shard else Cursor(start.epoch, key)
            unreadable = IssueCounts()
            for row, after in source.rows(index, FilePosition(at.rows, at.line, at.offset), unreadable):
                held_out = index == 0 and after.rows <= source.skipped
                if not held_out and self._maker.selector.keeps(index, row, self._report.issue_counts):
                    yield self._maker.entries(NumberedRow(after.rows - 1, 0, index, row), self._report), at
                at = Cursor(start.epoch, key, *after)
            self._report.issue_counts.merge(unreadable)  # counted in whichever buffer is being filled by now

    def _key(self, shard: Shard, epoch: int) -> str:
        """Return a shard's sort key. It depends on no other shard, so losing one leaves the rest in order."""
        if self._seed is None:
            return shard.name
        return hashlib.sha256(f"{self._seed} {epoch} {shard.id}".encode(errors="backslashreplace")).hexdigest()[:16]


def _tokens(entries: Sequence[Entry]) -> Ids:
    return np.concatenate([entry.samples[0].input_ids for entry in entries])
