"""A store over files of plain tokens holds only where each sample lies, and is built with no work per document."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from app.config import DatasetConfig, Overlong
from app.data.issues import DataIssue, IssueCounts
from app.data.record import NeedsSetting
from app.data.sources.selection import RowSelector
from app.data.sources.token_files import TokenFile, TokenFiles
from app.data.store.chunk import Chunk
from app.data.tokenize.overlong import Ints, LengthLimit
from app.messages import UserError

_SCANNED_TOKENS = 2**24


@dataclass(frozen=True)
class _Runs:
    """A run is a contiguous range of one file's tokens. Each array has an entry for each run."""

    documents: Ints
    """Each run begins in the document with this index."""
    starts: Ints
    lengths: Ints

    def where(self, chosen: NDArray[np.bool_]) -> "_Runs":
        return _Runs(self.documents[chosen], self.starts[chosen], self.lengths[chosen])


def map_chunks(
    source: TokenFiles,
    config: DatasetConfig,
    limit: LengthLimit,
    vocabulary: int,
    eos: int | None,
    image_token: int | None = None,
) -> Iterator[Chunk]:
    """In a run with images, the files must not hold `image_token`."""
    for key in ("filter", "transform", "_target_"):
        if getattr(config, key) is not None:
            raise UserError(f"Files of plain tokens are memory-mapped, not read as rows. Add dataset.{key}=null.")
    selection = Chunk(stop_ids=set() if eos is None else {eos})
    chosen = RowSelector(config, source.names).choose(source, selection.issue_counts)
    split_indices = np.full(source.count(), -1)
    split_indices[chosen] = np.arange(len(chosen))
    yield selection

    first_document = first_token = 0
    for index, (file, bounds, name) in enumerate(zip(source.files, source.bounds, source.names, strict=True)):
        largest, digest = _scan(file, bounds, name, vocabulary, image_token)
        chunk = Chunk(mapped=[file], largest_id=largest, digest=digest)
        documents = np.flatnonzero(split_indices[first_document : first_document + len(bounds) - 1] >= 0)
        cutter = _Cutter(file.map(), bounds, name, limit, chunk.issue_counts)
        samples = cutter.concatenated(documents) if config.concatenate else cutter.separate(documents)
        chunk.arrays = {
            "starts": first_token + samples.starts,
            "lengths": samples.lengths,
            "supervised": samples.lengths - 1,
            "sample_counts": np.ones_like(samples.lengths),
            "source_indices": first_document + samples.documents,
            "split_indices": split_indices[first_document + samples.documents],
            "transform_indices": np.zeros_like(samples.lengths),
            "files": np.full_like(samples.lengths, index),
            "lines": samples.documents + 1,
        }
        if limit.rule is Overlong.truncate_left:
            chunk.arrays["opening_starts"] = first_token + bounds[samples.documents]
            chunk.arrays["opening_lengths"] = samples.lengths - (bounds[samples.documents + 1] - samples.starts)
        yield chunk
        first_document += len(bounds) - 1
        first_token += file.count


def _scan(file: TokenFile, bounds: Ints, name: str, vocabulary: int, image_token: int | None) -> tuple[int, str]:
    """Check that every token id is in the vocabulary, and return the largest id and a digest of the contents."""
    digest, largest = hashlib.sha256(), 0
    for start in range(0, file.count, _SCANNED_TOKENS):
        count = min(_SCANNED_TOKENS, file.count - start)
        ids = np.fromfile(file.path, file.dtype, count, offset=file.offset + start * np.dtype(file.dtype).itemsize)
        digest.update(ids.data)
        has_fractions = ids.dtype.kind == "f" and (ids % 1).any()
        if has_fractions or not (ids.min() >= 0 and ids.max() < vocabulary):
            valid = (ids >= 0) & (ids.astype(np.float64) < vocabulary) & (ids % 1 == 0)
            at = int(valid.argmin())
            raise UserError(
                f"{name}:{np.searchsorted(bounds, start + at, side='right')}: the token id {ids[at]} is outside the "
                f"tokenizer's {vocabulary:,}. Use the model that it was made for, and check any dataset.token_type."
            )
        if image_token is not None and len(found := np.flatnonzero(ids == image_token)):
            raise UserError(
                f"{name}:{np.searchsorted(bounds, start + found[0], side='right')}: the token id {image_token} stands "
                "for an image, and files of tokens have no images. Train on those records in their own form."
            )
        largest = max(largest, int(ids.max()))
    return largest, digest.hexdigest()


@dataclass(frozen=True)
class _Cutter:
    tokens: NDArray[Any]
    bounds: Ints
    name: str
    limit: LengthLimit
    counts: IssueCounts

    def concatenated(self, documents: Ints) -> _Runs:
        """Join documents that are adjacent in the file into one run, and cut each run at the length limit."""
        runs = self._whole(documents)
        if len(documents):
            firsts = np.flatnonzero(np.diff(documents, prepend=-2) > 1)
            runs = _Runs(documents[firsts], runs.starts[firsts], np.add.reduceat(runs.lengths, firsts))
        rows, is_later = self._split(runs)
        rows = replace(rows, documents=np.searchsorted(self.bounds, rows.starts, side="right") - 1)
        return self._trainable(rows, is_later)

    def separate(self, documents: Ints) -> _Runs:
        runs = self._whole(documents)
        if (long := runs.lengths > self.limit.limit).any():
            runs = self._shortened(runs, long)
        pieces, is_later = self._split(runs)
        if self.limit.limit > 2:
            # A last piece of one token has nothing to predict, so it takes a token from the piece before.
            lone = np.flatnonzero((pieces.lengths == 1) & is_later)
            pieces.lengths[lone - 1] -= 1
            pieces.starts[lone] -= 1
            pieces.lengths[lone] += 1
        return self._trainable(pieces, is_later)

    def _whole(self, documents: Ints) -> _Runs:
        return _Runs(documents, self.bounds[documents], np.diff(self.bounds)[documents])

    def _shortened(self, runs: _Runs, long: NDArray[np.bool_]) -> _Runs:
        try:
            self.limit.refuse_if_asked(int(runs.lengths[long][0]))
        except NeedsSetting as error:
            raise UserError(f"{self.name}:{runs.documents[long][0] + 1}: {error}.") from None
        if self.limit.rule is not Overlong.split:
            kept = self.limit.limit if self.limit.truncates else 0
            for length, count in zip(*np.unique(runs.lengths[long], return_counts=True), strict=True):
                self.counts.add_overlong(int(length), kept, int(count))
        if self.limit.truncates:
            self._count(DataIssue.TRUNCATED, runs.documents[long])
            _, last = self.limit.truncate(self.tokens, runs.starts[long])
            # A sample that keeps its end starts there. Any first tokens that it keeps too are its opening.
            runs.starts[long] += np.where(last > 0, runs.lengths[long] - last, 0)
            runs.lengths[long] = self.limit.limit
            return runs
        if self.limit.rule is Overlong.drop:
            self._count(DataIssue.TOO_LONG, runs.documents[long])
            self.counts.add_needed_lengths(int(runs.lengths[long].min()), int(runs.lengths[long].max()))
            return runs.where(~long)
        self._count(DataIssue.SPLIT, runs.documents[long])
        return runs

    def _split(self, runs: _Runs) -> tuple[_Runs, NDArray[np.bool_]]:
        """Cut runs into pieces within the limit. The flags mark each piece that is not the first of its run."""
        limit = self.limit.limit
        counts = np.maximum((runs.lengths + limit - 1) // limit, 1)
        first_pieces = np.cumsum(counts) - counts
        offsets = (np.arange(counts.sum()) - np.repeat(first_pieces, counts)) * limit
        starts = np.repeat(runs.starts, counts) + offsets
        lengths = np.minimum(np.repeat(runs.lengths, counts) - offsets, limit)
        return _Runs(np.repeat(runs.documents, counts), starts, lengths), offsets > 0

    def _trainable(self, pieces: _Runs, is_later: NDArray[np.bool_]) -> _Runs:
        too_short = pieces.lengths < 2
        self._count(DataIssue.NO_ANSWER, pieces.documents[too_short & ~is_later])
        self._count(DataIssue.LONE_TOKEN, pieces.documents[too_short & is_later])
        return pieces.where(~too_short)

    def _count(self, issue: DataIssue, documents: Ints) -> None:
        self.counts.add(issue.name, len(documents), *(f"{self.name}:{at + 1}" for at in documents[:3]))
