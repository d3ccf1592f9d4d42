"""`Data` holds a run's training set and its held-out sets."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from app.data.corpus import Corpus, Part
from app.data.images.processor import ImageProcessor
from app.data.issues import IssueCounts
from app.data.stream import Stream


@dataclass(frozen=True)
class Data:
    train: Corpus | Stream
    held_out: dict[str, Corpus]
    """The keys are the sets' names. The set of `dataset.eval_split` or `dataset.eval_path` has the empty name."""
    pad_id: int
    template_date: str | None = None
    """The chat template wrote this date into the samples. It is None if the template writes no date."""
    prompt_form: str | None = None
    """This sentence says whether plain prompts went through the chat template. It is None if there was no choice."""
    processor: ImageProcessor | None = None
    """The model's processor is here if, and only if, the run reads images."""

    @property
    def inspected(self) -> Corpus:
        """Return the training records that are read before the run: a whole stored set, or a stream's first records.

        They serve for previews, estimates and early checks. What must hold for a whole stream is checked as it is read.
        """
        return self.train.first_records if isinstance(self.train, Stream) else self.train

    @property
    def inspected_parts(self) -> list[Part]:
        """Return the parts of the inspected training records and of every held-out set."""
        return [part for corpus in (self.inspected, *self.held_out.values()) for part in corpus.parts]

    @property
    def longest(self) -> int:
        """Return a length that no sample of the run exceeds."""
        return max(data.longest for data in (self.train, *self.held_out.values()))

    @property
    def blend_weights(self) -> dict[str, float]:
        sources = self.train.sources if isinstance(self.train, Stream) else self.train.parts
        return {source.name: source.weight for source in sources if source.weight is not None}

    def warnings(self, streamed: IssueCounts | None = None) -> dict[str, list[str]]:
        """Map each warning about dropped or changed data to its locations. `streamed` has a stream's counts so far."""
        counts = {f"Held out {name}": held.parts[0].store.issue_counts for name, held in self.held_out.items()}
        if isinstance(self.train, Stream):
            stream_title = "Training, as far as the stream was read since the last start"
            counts = {stream_title: streamed or IssueCounts()} | counts
        elif self.train not in self.held_out.values():
            counts = {f"Training {part.name}": part.store.issue_counts for part in self.train.parts} | counts
        ranked = [
            (rank, f"{title.strip()}: {text}", examples)
            for title, own in counts.items()
            for rank, text, examples in own.ranked_warnings()
        ]
        return {text: examples for _, text, examples in sorted(ranked, key=lambda warning: warning[0])}

    def records(self, source: str | None = None) -> Iterator[tuple[Corpus, int]]:
        """Yield each training record once, in split order, from all sources or one. This reads a stream to its end."""
        corpora: Iterable[Corpus]
        if isinstance(self.train, Stream):
            corpora = self.train.first_pass(source)
        elif source is None:
            corpora = [self.train]
        else:
            spec = replace(self.train.spec, span_rule=None)
            corpora = [Corpus([part], spec) for part in self.train.parts if part.name == source]
        for corpus in corpora:
            yield from zip(itertools.repeat(corpus), range(len(corpus)))
