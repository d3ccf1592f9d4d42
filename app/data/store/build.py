"""Selecting a split's rows and tokenizing them, in parallel, into a store's chunks."""

import itertools
import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
from tqdm import tqdm

from app.config import DatasetConfig
from app.config.splits import Split
from app.data.issues import DataIssue, IssueCounts
from app.data.record import BadRecord
from app.data.row_tokenizer import RowTokenizer
from app.data.sample import Sample
from app.data.sources.filters import RowFilter
from app.data.sources.locate import Indices, Source
from app.data.sources.rows import Row
from app.data.store.token_store import Chunk
from app.data.tokenize.documents import Ids, cut_rows, plain_sample
from app.data.tokenize.overlong import TooLong
from app.lifetime import exit_with_parent
from app.messages import UserError

_CHUNK_ROWS = 128
_MAX_WORKERS = 32

# A row with its place in the source, its place in the split and its file.
Placed = tuple[int, int, tuple[int, Row]]


@dataclass(frozen=True)
class Entry:
    """A record on its way into a store."""

    samples: Sequence[Sample]
    place: int
    rank: int
    file: int
    line: int


def chunk_of(entries: Sequence[Entry]) -> Chunk:
    samples = [sample for entry in entries for sample in entry.samples]
    if not samples:
        return Chunk()
    columns = {f"{name}s": [getattr(entry, name) for entry in entries] for name in ("place", "rank", "file", "line")}
    columns["sample_counts"] = [len(entry.samples) for entry in entries]
    columns["lengths"] = [len(sample) for sample in samples]
    columns["supervised"] = [np.count_nonzero(sample.supervised) for sample in samples]
    arrays = {name: np.array(values) for name, values in columns.items()}
    arrays["tokens"] = np.concatenate([sample.input_ids for sample in samples])
    arrays["mask"] = np.concatenate([sample.supervised for sample in samples])
    return Chunk(arrays)


@dataclass(frozen=True)
class RowWorker:
    tokenize: RowTokenizer
    names: Sequence[str]
    skip_bad_records: bool

    def __call__(self, rows: Sequence[Placed]) -> Chunk:
        issues = Chunk()
        entries = [entry for row in rows for entry in self.entries(row, issues)]
        return replace(issues, arrays=chunk_of(entries).arrays)

    def entries(self, placed: Placed, issues: Chunk) -> list[Entry]:
        """What is left out, and the stop tokens, go to `issues`."""
        place, rank, (file, row) = placed
        origin = f"{self.names[file]}:{row.line}"
        try:
            result = self.tokenize(row.fields())
        except TooLong as error:
            raise UserError(f"{origin}: {error}.") from None
        except BadRecord as error:
            _bad(origin, error, self.skip_bad_records, issues.issue_counts)
            return []
        for issue, count in result.issues.items():
            issues.issue_counts.add(issue.name, count, origin)
        issues.stop_ids |= result.stop_ids if result.samples else set()
        records = [[sample] for sample in result.samples] if result.pieces else [result.samples]
        return [Entry(samples, place, rank, file, row.line) for samples in records if samples]


def keeps(rule: RowFilter, row: Row, name: str, skip_bad_records: bool, issue_counts: IssueCounts) -> bool:
    try:
        kept = rule.keeps(row.fields())
    except BadRecord as error:
        _bad(f"{name}:{row.line}", error, skip_bad_records, issue_counts)
        return False
    issue_counts.add(DataIssue.FILTERED.name, not kept, f"{name}:{row.line}")
    return kept


def choose(source: Source, config: DatasetConfig, issue_counts: IssueCounts) -> Indices:
    """The places of a split's rows, in its order."""
    kept = np.arange(source.count()) if config.filter is None else _filter(source, config, issue_counts)
    chosen = kept[Split.parse(config.split).select(len(kept), config.shuffle_seed)]
    if not len(chosen):
        left = f"{len(kept):,} records" + " that pass dataset.filter" * bool(config.filter)
        raise UserError(f"The split {config.split} of {config.path} is empty: there are {left}.")
    issue_counts.add(DataIssue.CAPPED.name, len(chosen) - len(chosen[: config.max_records]))
    return chosen[: config.max_records]


def build_chunks(source: Source, config: DatasetConfig, tokenize: RowTokenizer) -> Iterator[Chunk]:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads would fight the workers for cores
    issue_counts = IssueCounts()
    chosen = choose(source, config, issue_counts)
    yield Chunk(issue_counts=issue_counts)

    ranks = np.argsort(chosen)
    rows = zip(map(int, chosen[ranks]), map(int, ranks), source.rows(chosen[ranks]), strict=True)
    with tqdm(rows, total=len(chosen), desc="Tokenizing", unit=" records", delay=1, leave=False) as progress:
        counted = iter(progress)
        batches = iter(lambda: list(itertools.islice(counted, _CHUNK_ROWS)), [])
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        workers = min(config.workers or min(cores, _MAX_WORKERS), -(-len(chosen) // _CHUNK_ROWS))
        chunks = _map(RowWorker(tokenize, source.names, config.skip_bad_records), batches, workers)
        yield from _joined(chunks, config.max_length, source.names) if config.concatenate else chunks


def joined_entry(ids: Ids, first: Entry, names: Sequence[str], issue_counts: IssueCounts) -> Entry | None:
    """A row of joined documents is known by the one in which it begins."""
    issue_counts.add(DataIssue.LONE_TOKEN.name, len(ids) < 2, f"{names[first.file]}:{first.line}")
    return replace(first, samples=[plain_sample(ids)]) if len(ids) > 1 else None


def _joined(chunks: Iterable[Chunk], length: int, names: Sequence[str]) -> Iterator[Chunk]:
    """In the source's order."""
    issues = Chunk()

    def documents() -> Iterator[tuple[Ids, Entry]]:
        for chunk in chunks:
            issues.issue_counts.merge(chunk.issue_counts)
            issues.stop_ids |= chunk.stop_ids
            if arrays := chunk.arrays:
                origins = zip(*(arrays[name].tolist() for name in ("places", "ranks", "files", "lines")), strict=True)
                pieces = np.split(arrays["tokens"], arrays["lengths"].cumsum()[:-1])
                yield from zip(pieces, (Entry((), *origin) for origin in origins), strict=True)

    for rank, row in enumerate(cut_rows(documents(), length)):
        if entry := joined_entry(row.ids, replace(row.first, rank=rank), names, issues.issue_counts):
            yield chunk_of([entry])
    yield issues


def _filter(source: Source, config: DatasetConfig, issue_counts: IssueCounts) -> Indices:
    rule = RowFilter(config.filter or "")
    kept = bytearray(
        keeps(rule, row, source.names[file], config.skip_bad_records, issue_counts) for file, row in source.rows()
    )
    rule.require_columns()
    return np.flatnonzero(kept)


def _bad(origin: str, error: BadRecord, skip: bool, issue_counts: IssueCounts) -> None:
    if not skip:
        problem = f"{origin}: {str(error).rstrip('.')}."
        raise UserError(f"{problem}\nTo skip bad records, add dataset.skip_bad_records=true.") from None
    issue_counts.add(DataIssue.BAD_RECORD.name, 1, f"{origin}: {error}")


def _map(worker: RowWorker, batches: Iterable[list[Placed]], workers: int) -> Iterator[Chunk]:
    """In order, with only a few batches in flight, so that memory does not grow with the data."""
    if workers == 1:
        yield from map(worker, batches)
        return
    # Forked workers inherit the tokenizer. Spawned ones would each spend seconds importing.
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _adopt, (worker,)) as pool:
        pending: deque[Future[Chunk]] = deque()
        for batch in batches:
            pending.append(pool.submit(_work, batch))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


_worker: RowWorker


def _adopt(worker: RowWorker) -> None:
    global _worker
    _worker = worker
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent speaks for an interrupted job
    exit_with_parent()


def _work(batch: list[Placed]) -> Chunk:
    return _worker(batch)
