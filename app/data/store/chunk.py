"""The arrays of a token store, and the pieces in which they are built."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from app.data.issues import IssueCounts
from app.data.sample import Sample
from app.data.sources.token_files import TokenFile

# In a store's folder, each array is a file of that name. Records are in the source's order.
ARRAYS = {
    # For each token.
    "tokens": "<i4",
    "mask": "?",
    # For each sample.
    "lengths": "<i4",
    "supervised": "<i4",
    "has_weights": "?",
    "total_weights": "<f8",  # of its supervised tokens
    # For each token of the samples that have weights.
    "weights": "<f4",
    # For each record.
    "sample_counts": "<i4",
    "source_indices": "<i8",  # of its row, from 0
    "split_indices": "<i8",  # of its row in the split, after any shuffle
    "transform_indices": "<i4",  # among the rows that dataset.transform made of that row
    "files": "<i4",
    "lines": "<i8",
    # For each sample, in place of `tokens` and `mask`, where the store maps files of plain tokens.
    "starts": "<i8",
    # Under truncate_left, such a sample may have special tokens from further back in front of those at `starts`.
    "opening_starts": "<i8",
    "opening_lengths": "<i4",
}


@dataclass
class Chunk:
    """Some records' part of a store."""

    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)
    issue_counts: IssueCounts = field(default_factory=IssueCounts)
    stop_ids: set[int] = field(default_factory=set)
    # For tokens that stay in their own file.
    mapped: list[TokenFile] = field(default_factory=list)
    largest_id: int = 0
    digest: str = ""


@dataclass(frozen=True)
class Entry:
    """A tokenized record, with where it came from."""

    samples: Sequence[Sample]
    source_index: int
    split_index: int
    file: int
    line: int
    transform_index: int = 0


def arrays_of(entries: Sequence[Entry]) -> dict[str, NDArray[Any]]:
    samples = [sample for entry in entries for sample in entry.samples]
    if not samples:
        return {}
    return {
        "tokens": np.concatenate([sample.input_ids for sample in samples]),
        "mask": np.concatenate([sample.supervised for sample in samples]),
        "lengths": np.array([len(sample) for sample in samples]),
        "supervised": np.array([np.count_nonzero(sample.supervised) for sample in samples]),
        "has_weights": np.array([sample.weights is not None for sample in samples]),
        "total_weights": np.array([sample.total_weight for sample in samples]),
        "weights": np.concatenate([np.empty(0, np.float32), *(s.weights for s in samples if s.weights is not None)]),
        "sample_counts": np.array([len(entry.samples) for entry in entries]),
        "source_indices": np.array([entry.source_index for entry in entries]),
        "split_indices": np.array([entry.split_index for entry in entries]),
        "transform_indices": np.array([entry.transform_index for entry in entries]),
        "files": np.array([entry.file for entry in entries]),
        "lines": np.array([entry.line for entry in entries]),
    }
