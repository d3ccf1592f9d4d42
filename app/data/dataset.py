"""All of a run's data."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from app.data.corpus import Corpus, Part
from app.data.stream import Stream, first_pass


@dataclass(frozen=True)
class Data:
    train: Corpus
    """Of a stream, only the first records, for the checks and the preview."""
    held_out: dict[str, Corpus]
    """By name. The set of `dataset.eval_split` or `dataset.eval_path` has the empty name."""
    pad_id: int
    stream: Stream | None = None

    def records(self) -> Iterator[tuple[Corpus, int]]:
        """Each training record once, in its split's order. This reads a stream to its end."""
        for corpus in [self.train] if self.stream is None else first_pass(self.stream):
            yield from zip(itertools.repeat(corpus), range(len(corpus)))

    @property
    def parts(self) -> list[Part]:
        return [part for corpus in (self.train, *self.held_out.values()) for part in corpus.parts]

    @property
    def longest(self) -> int:
        if self.stream is not None:
            return self.stream.lanes[0].config.max_length
        return max(int(corpus.lengths.max()) for corpus in (self.train, *self.held_out.values()))

    @property
    def largest_id(self) -> int:
        if self.stream is not None:
            return len(self.stream.tokenizer) - 1
        return max(part.store.largest_id for part in self.parts)

    @property
    def stop_ids(self) -> list[int]:
        """The stop tokens that training supervises."""
        return sorted({stop for part in self.train.parts for stop in part.store.stop_ids})
