"""This module defines the arrays of a token store, and the chunks in which they are built."""

import json
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from app.data.images.files import Stamp
from app.data.images.image import ImageRef, PlacedImage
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
    # Where there are named fields: all samples' JSON objects end to end, and the bytes that each takes.
    "fields": "u1",
    "field_sizes": "<i4",
    # Each sample's images as JSON, end to end, and the bytes that each sample takes, which are 0 if it has none.
    "images": "u1",
    "image_sizes": "<i4",
    # The same without the files' locations, for the digest.
    "image_contents": "u1",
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
    """A chunk holds a store's arrays and issue counts for some of its records."""

    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)
    issue_counts: IssueCounts = field(default_factory=IssueCounts)
    stop_ids: set[int] = field(default_factory=set)
    image_files: list[Stamp] = field(default_factory=list)
    # For tokens that stay in their own file.
    mapped: list[TokenFile] = field(default_factory=list)
    largest_id: int = 0
    digest: str = ""


@dataclass(frozen=True)
class Entry:
    """An entry is a tokenized record, with its place in the source and in the split."""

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
    fields = [json.dumps(sample.fields, sort_keys=True).encode() for sample in samples if sample.fields]
    images = [_as_json(sample.images) for sample in samples]
    unlocated = ([replace(own, ref=replace(own.ref, location="")) for own in sample.images] for sample in samples)
    return {
        "images": np.frombuffer(b"".join(images), dtype=np.uint8),
        "image_sizes": np.array([len(own) for own in images], dtype=np.int32),
        "image_contents": np.frombuffer(b"".join(map(_as_json, unlocated)), dtype=np.uint8),
        "fields": np.frombuffer(b"".join(fields), dtype=np.uint8),
        "field_sizes": np.array([len(own) for own in fields], dtype=np.int32),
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


def _as_json(images: Sequence[PlacedImage]) -> bytes:
    return json.dumps([astuple(image) for image in images]).encode() if images else b""


def images_from(stored: bytes) -> tuple[PlacedImage, ...]:
    """Read one sample's part of the array `images`."""
    placed = [(ImageRef(*ref), start, end) for ref, start, end in json.loads(stored)] if stored else []
    return tuple(PlacedImage(replace(ref, grid=tuple(ref.grid)), start, end) for ref, start, end in placed)
