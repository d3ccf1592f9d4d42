"""Records tokenized as they are read, a buffer at a time and without end. Every rank reads the same ones."""

import hashlib
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from threading import Event
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from app.config import DatasetConfig
from app.data.corpus import Corpus, Part
from app.data.issues import DataIssue
from app.data.row_tokenizer import RowTokenizer
from app.data.sources.files import FilePosition, Unreadable
from app.data.sources.filters import RowFilter
from app.data.sources.rows import Row
from app.data.sources.shards import SKIP_FIX, Shard
from app.data.store.build import Entry, RowWorker, chunk_of, joined_entry, keeps
from app.data.store.token_store import Chunk, Store
from app.data.tokenize.documents import Ids, cut_rows
from app.messages import UserError
from app.objectives.bidirectional import SpanRule


class Cursor(NamedTuple):
    """Where a source goes on. Checkpoints hold it as a list."""

    epoch: int = 1
    shard: str = ""
    """Its key in the epoch's order."""
    rows: int = 0
    line: int = 0
    offset: int = 0
    used: int = 0
    """Of the next row: its pieces that were taken or, where documents are joined, its tokens."""
    drawn: int = 0


@dataclass(frozen=True)
class StreamSource:
    """One source of a stream."""

    name: str
    config: DatasetConfig
    shards: Sequence[Shard]
    skipped: int
    """Rows at the start of the first shard, which are held out."""
    weight: float | None


@dataclass(frozen=True)
class Buffer:
    corpus: Corpus
    epoch: int
    """In a blend, that of the source which has gone round least."""
    cursors: tuple[Cursor, ...]
    """From which it is filled again."""


@dataclass(frozen=True)
class Stream:
    lanes: Sequence[StreamSource]
    tokenizer: PreTrainedTokenizerBase
    stop_ids: Collection[int]
    span_rule: SpanRule | None = None

    def buffers(
        self, size: int, seed: int | None, cursors: Sequence[Sequence[Any]] = (), abandoned: Event | None = None
    ) -> Iterator[Buffer]:
        """Of `size` records, apart from an epoch's last. With no `seed`, shards come in the order of their names."""
        starts = [Cursor(*cursor) for cursor in cursors] or [Cursor()] * len(self.lanes)
        readers = [
            _Reader(lane, RowTokenizer(self.tokenizer, lane.config, self.stop_ids), seed, start)
            for lane, start in zip(self.lanes, starts, strict=True)
        ]
        while True:
            before, count = tuple(reader.cursor for reader in readers), 0
            while count < size:
                if abandoned is not None and abandoned.is_set():
                    return
                # The source that is furthest behind its share goes next.
                took = min(readers, key=lambda reader: (reader.cursor.drawn + 0.5) / (reader.lane.weight or 1)).take()
                count += took
                if not took and len(readers) == 1:
                    break  # so that no record meets itself in a buffer
            if count:
                parts = [reader.hand_over() for reader in readers if reader.entries]
                yield Buffer(Corpus(parts, span_rule=self.span_rule), min(cursor.epoch for cursor in before), before)


class _Reader:
    def __init__(self, lane: StreamSource, tokenize: RowTokenizer, seed: int | None, start: Cursor) -> None:
        self.lane, self.cursor, self._seed = lane, start, seed
        self.entries: list[Entry] = []
        self._names = [shard.location for shard in lane.shards]
        self._work = RowWorker(tokenize, self._names, lane.config.skip_bad_records)
        self._filter = RowFilter(lane.config.filter) if lane.config.filter else None
        self._issues = Chunk()
        self._epoch = self._records(start)

    def take(self) -> bool:
        """One more record, or False at the end of an epoch."""
        entry, after = next(self._epoch, (None, None))
        if entry is None or after is None:
            if not self.cursor.shard:
                causes = "".join(f"\n  {line}" for line in self._issues.issue_counts.lines())
                raise UserError(f"A whole pass over {self.lane.config.path} gave no record.{causes}")
            self.cursor = Cursor(self.cursor.epoch + 1, drawn=self.cursor.drawn)
            self._epoch = self._records(self.cursor)
            return False
        self.entries.append(replace(entry, rank=len(self.entries)))
        self.cursor = after._replace(drawn=self.cursor.drawn + 1)
        return True

    def hand_over(self) -> Part:
        chunk = replace(self._issues, arrays=chunk_of(self.entries).arrays)
        self.entries, self._issues = [], Chunk()
        return Part(self.lane.name, Store.held(chunk), self._names, "")

    def _records(self, start: Cursor) -> Iterator[tuple[Entry, Cursor]]:
        """The rest of an epoch, each record with the cursor after it."""
        config, documents = self.lane.config, self._tokenized(start)
        if not config.concatenate:
            for entries, at in documents:
                for used in range(at.used, len(entries)):
                    yield entries[used], at._replace(used=used + 1)
            return
        tokens: Iterator[tuple[Ids, tuple[Entry, Cursor]]] = (
            (entry.samples[0].input_ids[at.used :], (entry, at)) for entries, at in documents for entry in entries
        )
        for row in cut_rows(tokens, config.max_length):
            if entry := joined_entry(row.ids, row.first[0], self._names, self._issues.issue_counts):
                yield entry, row.last[1]._replace(used=row.last[1].used + row.used)

    def _tokenized(self, start: Cursor) -> Iterator[tuple[list[Entry], Cursor]]:
        """Each row's records, with the cursor before that row."""
        for key, index in sorted((self._key(shard, start.epoch), at) for at, shard in enumerate(self.lane.shards)):
            if key < start.shard:
                continue
            at = start if key == start.shard else Cursor(start.epoch, key)
            for row, after in self._rows(index, FilePosition(at.rows, at.line, at.offset)):
                if not (index == 0 and after.rows <= self.lane.skipped) and self._passes(index, row):
                    yield self._work.entries((after.rows - 1, 0, (index, row)), self._issues), at
                at = Cursor(start.epoch, key, *after)

    def _passes(self, index: int, row: Row) -> bool:
        skip = self.lane.config.skip_bad_records
        return self._filter is None or keeps(self._filter, row, self._names[index], skip, self._issues.issue_counts)

    def _rows(self, index: int, start: FilePosition) -> Iterator[tuple[Row, FilePosition]]:
        shard = self.lane.shards[index]
        try:
            yield from shard.rows(self.lane.config, start)
        except Unreadable as error:
            if not self.lane.config.skip_missing_shards:
                raise UserError(f"{str(error).rstrip('.')}. {SKIP_FIX}") from None
            self._issues.issue_counts.add(DataIssue.MISSING_SHARD.name, 1, shard.location)

    def _key(self, shard: Shard, epoch: int) -> str:
        """Each shard has its own, so the others keep their order if one is lost."""
        if self._seed is None:
            return shard.name
        return hashlib.sha256(f"{self._seed} {epoch} {shard.id}".encode(errors="backslashreplace")).hexdigest()[:16]


def first_pass(stream: Stream) -> Iterator[Corpus]:
    """Each source once, in order."""
    for lane in stream.lanes:
        buffers = replace(stream, lanes=[lane]).buffers(lane.config.shuffle_buffer, seed=None)
        yield from (buffer.corpus for buffer in itertools.takewhile(lambda buffer: buffer.epoch == 1, buffers))
