"""Make samples of raw documents, either by splitting them at line ends or by concatenating and cutting them."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from app.data.sample import Sample

T = TypeVar("T")
Ids = NDArray[np.int32]


def plain_sample(ids: Ids) -> Sample:
    return Sample(ids, np.arange(len(ids)) > 0)


class Splitter:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, limit: int) -> None:
        self._limit = limit
        self._ends_line = functools.cache(lambda token: tokenizer.decode([token]).rstrip(" \t").endswith("\n"))

    def __call__(self, ids: Ids) -> list[Ids]:
        """Split a document, at line ends if possible. Each piece has two tokens or more, where the limit allows."""
        pieces, start = [], 0
        while len(ids) - start > self._limit:
            latest = max(min(start + self._limit, len(ids) - 2), start + 2)
            end = next((end for end in range(latest, start + 1, -1) if self._ends_line(int(ids[end - 1]))), latest)
            pieces.append(ids[start:end])
            start = end
        return [*pieces, ids[start:]]


class Cut(NamedTuple, Generic[T]):
    ids: Ids
    first: T
    """The row begins in this document."""
    last: T
    used: int
    """The rows so far have taken this many of the last document's tokens."""


def cut_rows(documents: Iterable[tuple[Ids, T]], length: int) -> Iterator[Cut[T]]:
    """Concatenate the documents and cut them into rows of `length` tokens. The last row may be short."""
    held: list[tuple[Ids, T]] = []
    room = length

    def row(parts: Sequence[tuple[Ids, T]], used: int) -> Cut[T]:
        return Cut(np.concatenate([ids for ids, _ in parts]), parts[0][1], parts[-1][1], used)

    used = 0
    for ids, document in documents:
        start = 0
        while start < len(ids):
            held.append((ids[start : start + room], document))
            taken = len(held[-1][0])
            start = used = start + taken
            room -= taken
            if not room:
                yield row(held, used)
                held, room = [], length
    if held:
        yield row(held, used)
