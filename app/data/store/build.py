"""This module tokenizes a split's rows, in parallel, into a store's chunks."""

import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace

import numpy as np
import torch

from app.arithmetic import ceil_div
from app.background import exit_with_parent
from app.config import DatasetConfig
from app.data.sources.locate import Source
from app.data.store.chunk import Chunk, Entry, arrays_of
from app.data.store.entries import EntryMaker, NumberedRow
from app.data.tokenize.documents import Ids, cut_rows
from app.messages import UserError
from app.progress import ProgressBar

_CHUNK_ROWS = 128
_CHUNK_BYTES = 2**23
_MAX_WORKERS = 32


def build_chunks(source: Source, config: DatasetConfig, maker: EntryMaker) -> Iterator[Chunk]:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads would fight the workers for cores
    selection = Chunk()
    chosen = maker.selector.choose(source, selection.issue_counts)
    yield selection

    # The source is read once, from its start, whatever the split's order is.
    split_indices = np.argsort(chosen)
    source_indices = chosen[split_indices]
    numbered = zip(source_indices, split_indices, source.rows(source_indices), strict=True)
    rows = (NumberedRow(int(in_source), int(in_split), *row) for in_source, in_split, row in numbered)
    workers = min(config.workers or min(_cores(), _MAX_WORKERS), ceil_div(len(chosen), _CHUNK_ROWS))
    with ProgressBar("Tokenizing", len(chosen), transient=True) as progress:
        chunks = _map(maker, _batches(progress.over(rows)), workers)
        yield from _concatenated(chunks, config.length_limit, maker) if config.concatenate else chunks


def _batches(rows: Iterable[NumberedRow]) -> Iterator[list[NumberedRow]]:
    """Group the rows for the workers. Rows that hold their images' bytes are large, so fewer of those go together."""
    batch: list[NumberedRow] = []
    size = 0
    for row in rows:
        batch.append(row)
        size += row.row.size
        if len(batch) == _CHUNK_ROWS or size >= _CHUNK_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _concatenated(chunks: Iterable[Chunk], length: int, maker: EntryMaker) -> Iterator[Chunk]:
    """Concatenate the documents in the source's order, and cut them into rows of `length` tokens."""
    report = Chunk()

    def documents() -> Iterator[tuple[Ids, Entry]]:
        for chunk in chunks:
            report.issue_counts.merge(chunk.issue_counts)
            report.stop_ids |= chunk.stop_ids
            if arrays := chunk.arrays:
                columns = [arrays[name].tolist() for name in ("source_indices", "split_indices", "files", "lines")]
                origins = (Entry((), *origin) for origin in zip(*columns, strict=True))
                yield from zip(np.split(arrays["tokens"], arrays["lengths"].cumsum()[:-1]), origins, strict=True)

    for number, row in enumerate(cut_rows(documents(), length)):
        if entry := maker.concatenated(row.ids, replace(row.first, split_index=number), report.issue_counts):
            yield Chunk(arrays_of([entry]))
    yield report


def _map(maker: EntryMaker, batches: Iterable[list[NumberedRow]], workers: int) -> Iterator[Chunk]:
    """Tokenize the batches in order, with only a few in flight, so that memory does not grow with the data."""
    if workers == 1:
        yield from map(maker.chunk, batches)
        return
    # Forked workers inherit the tokenizer. Spawned ones would each spend seconds importing.
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (maker,)) as pool:
        pending: deque[Future[Chunk]] = deque()
        try:
            for batch in batches:
                pending.append(pool.submit(_work, batch))
                if len(pending) > 2 * workers:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)
        except BrokenProcessPool:
            raise UserError(
                f"One of the {workers} processes that tokenize was killed, most often for lack of memory. "
                f"Nothing was stored. Run again with dataset.workers={workers // 2}."
            ) from None


_maker: EntryMaker


def _start_worker(maker: EntryMaker) -> None:
    global _maker
    _maker = maker
    torch.set_num_threads(1)  # the image processor would wait for the parent's threads, which a fork does not copy
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent reports an interrupted job
    exit_with_parent()


def _work(batch: list[NumberedRow]) -> Chunk:
    return _maker.chunk(batch)
