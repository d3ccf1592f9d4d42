"""All of a run's data."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from app.data.corpus import Corpus, Part
from app.data.stream import Stream


@dataclass(frozen=True)
class Data:
    train: Corpus | Stream
    held_out: dict[str, Corpus]
    """By name. The set of `dataset.eval_split` or `dataset.eval_path` has the empty name."""
    pad_id: int

    @property
    def inspected(self) -> Corpus:
        """The training records that were read before the run: all of a stored set, or the first of a stream.

        They serve for previews, estimates and early checks. What must hold for a whole stream is checked as it is read.
        """
        return self.train.first_records if isinstance(self.train, Stream) else self.train

    @property
    def inspected_parts(self) -> list[Part]:
        """With the held-out ones."""
        return [part for corpus in (self.inspected, *self.held_out.values()) for part in corpus.parts]

    @property
    def longest(self) -> int:
        """No sample of the run is longer."""
        return max(data.longest for data in (self.train, *self.held_out.values()))

    def records(self) -> Iterator[tuple[Corpus, int]]:
        """Each training record once, in its split's order. This reads a stream to its end."""
        for corpus in self.train.first_pass() if isinstance(self.train, Stream) else [self.train]:
            yield from zip(itertools.repeat(corpus), range(len(corpus)))
