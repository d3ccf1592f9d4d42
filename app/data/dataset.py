"""All of a run's data."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from app.data.corpus import Corpus, Part
from app.data.issues import IssueCounts
from app.data.stream import Stream


@dataclass(frozen=True)
class Data:
    train: Corpus | Stream
    held_out: dict[str, Corpus]
    """By name. The set of `dataset.eval_split` or `dataset.eval_path` has the empty name."""
    pad_id: int
    template_date: str | None = None
    """That the chat template wrote, if it writes one."""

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

    @property
    def weights(self) -> dict[str, float]:
        """Of a weighted blend's sources, by name."""
        sources = self.train.sources if isinstance(self.train, Stream) else self.train.parts
        return {source.name: source.weight for source in sources if source.weight is not None}

    def warnings(self, streamed: IssueCounts | None = None) -> dict[str, list[str]]:
        """What was dropped or changed, with where. `streamed` is for as much of a stream as has been read."""
        counts = {f"Held out {name}": held.parts[0].store.issue_counts for name, held in self.held_out.items()}
        if isinstance(self.train, Stream):
            counts = {
                "Training, as far as the stream was read since the last start": streamed or IssueCounts()
            } | counts
        elif self.train not in self.held_out.values():
            counts = {f"Training {part.name}": part.store.issue_counts for part in self.train.parts} | counts
        return {f"{title.strip()}: {text}": at for title, own in counts.items() for text, at in own.warnings().items()}

    def records(self, source: str | None = None) -> Iterator[tuple[Corpus, int]]:
        """Each training record once, or each of one source, in its split's order. This reads a stream to its end."""
        corpora: Iterable[Corpus]
        if isinstance(self.train, Stream):
            corpora = self.train.first_pass(source)
        elif source is None:
            corpora = [self.train]
        else:
            corpora = [Corpus([part], self.train.paired) for part in self.train.parts if part.name == source]
        for corpus in corpora:
            yield from zip(itertools.repeat(corpus), range(len(corpus)))
