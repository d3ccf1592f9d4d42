"""A store over files of plain tokens. It holds only where each sample lies, and is built with no work per document."""

import hashlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from app.config import DatasetConfig, Overlong
from app.data.issues import DataIssue, IssueCounts
from app.data.sources.token_files import TokenFile, TokenFiles
from app.data.store.build import choose
from app.data.store.token_store import Chunk
from app.messages import UserError

_SCANNED_TOKENS = 2**24


def map_chunks(source: TokenFiles, config: DatasetConfig, vocabulary: int, eos: int | None) -> Iterator[Chunk]:
    if config.filter is not None:
        raise UserError("Files of tokens have no columns to filter by. Add dataset.filter=null.")
    issue_counts = IssueCounts()
    chosen = choose(source, config, issue_counts)
    ranks = np.full(source.count(), -1)
    ranks[chosen] = np.arange(len(chosen))
    yield Chunk(issue_counts=issue_counts, stop_ids=set() if eos is None else {eos})

    first_document = first_token = 0
    for index, (file, bounds, name) in enumerate(zip(source.files, source.bounds, source.names, strict=True)):
        largest, digest = _scan(file, bounds, name, vocabulary)
        chunk = Chunk(mapped=[file], largest_id=largest, digest=digest)
        documents = np.flatnonzero(ranks[first_document : first_document + len(bounds) - 1] >= 0)
        documents, starts, lengths = _pieces(documents, bounds, name, config, chunk.issue_counts)
        chunk.arrays = {
            "starts": first_token + starts,
            "lengths": lengths,
            "supervised": lengths - 1,
            "sample_counts": np.ones_like(lengths),
            "places": first_document + documents,
            "ranks": ranks[first_document + documents],
            "files": np.full_like(lengths, index),
            "lines": documents + 1,
        }
        yield chunk
        first_document, first_token = first_document + len(bounds) - 1, first_token + file.count


def _scan(file: TokenFile, bounds: NDArray[np.int64], name: str, vocabulary: int) -> tuple[int, str]:
    """The largest id, and the digest of the contents."""
    digest, largest = hashlib.sha256(), 0
    for start in range(0, file.count, _SCANNED_TOKENS):
        count = min(_SCANNED_TOKENS, file.count - start)
        ids = np.fromfile(file.path, file.dtype, count, offset=file.offset + start * np.dtype(file.dtype).itemsize)
        digest.update(ids.data)
        if not (ids.min() >= 0 and ids.max() < vocabulary) or (ids.dtype.kind == "f" and (ids % 1).any()):
            at = int((~((ids >= 0) & (ids.astype(np.float64) < vocabulary) & (ids % 1 == 0))).argmax())
            raise UserError(
                f"{name}:{np.searchsorted(bounds, start + at, side='right')}: the token id {ids[at]} is outside the "
                f"tokenizer's {vocabulary:,}. Use the model that it was made for, and check any dataset.token_type."
            )
        largest = max(largest, int(ids.max()))
    return largest, digest.hexdigest()


def _pieces(
    documents: NDArray[np.int64], bounds: NDArray[np.int64], name: str, config: DatasetConfig, issue_counts: IssueCounts
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """Each sample's document, start and length."""
    limit, starts, lengths = config.max_length, bounds[documents], np.diff(bounds)[documents]

    def note(kind: DataIssue, which: NDArray[np.bool_]) -> None:
        issue_counts.add(kind.name, int(which.sum()), *(f"{name}:{at + 1}" for at in documents[which][:3]))

    if config.concatenate and len(documents):
        # Neighbours in the file make one run, which is then cut as a long document is.
        opens = np.flatnonzero(np.diff(documents, prepend=-2) > 1)
        documents, starts, lengths = documents[opens], starts[opens], np.add.reduceat(lengths, opens)
    elif (long := lengths > limit).any():
        if config.overlong is Overlong.error:
            raise UserError(
                f"{name}:{documents[long][0] + 1}: the document has {lengths[long][0]:,} tokens, over "
                f"dataset.max_length={limit}. Raise that, or add dataset.overlong=split."
            )
        note(
            {Overlong.split: DataIssue.SPLIT, Overlong.drop: DataIssue.TOO_LONG}.get(
                config.overlong, DataIssue.TRUNCATED
            ),
            long,
        )
        if config.overlong is Overlong.drop:
            documents, starts, lengths = documents[~long], starts[~long], lengths[~long]
        elif config.overlong is not Overlong.split:
            starts = starts + np.maximum(lengths - limit, 0) * (config.overlong is Overlong.truncate_left)
            lengths = np.minimum(lengths, limit)

    counts = np.maximum(-(-lengths // limit), 1)
    offsets = (np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)) * limit
    documents, starts, lengths = (np.repeat(values, counts) for values in (documents, starts, lengths))
    starts, lengths = starts + offsets, np.minimum(lengths - offsets, limit)
    if config.concatenate:
        documents = np.searchsorted(bounds, starts, side="right") - 1
    elif limit > 2:
        alone = np.flatnonzero((lengths == 1) & (offsets > 0))  # a last token takes the one before it along
        lengths[alone - 1], starts[alone], lengths[alone] = limit - 1, starts[alone] - 1, 2
    note(DataIssue.NO_ANSWER, (lengths < 2) & (offsets == 0))
    note(DataIssue.LONE_TOKEN, (lengths < 2) & (offsets > 0))
    return documents[lengths > 1], starts[lengths > 1], lengths[lengths > 1]
