"""The runs of a sample that are read in both directions."""

import itertools
import zlib
from dataclasses import dataclass, replace

import numpy as np

from app.config import Objective, ObjectiveConfig
from app.data.sample import Sample


def has_spans(objective: ObjectiveConfig) -> bool:
    return objective.name in (Objective.prefix_lm, Objective.semi_causal)


@dataclass(frozen=True)
class SpanRule:
    objective: ObjectiveConfig
    seed: int
    eos: int | None

    @classmethod
    def of(cls, objective: ObjectiveConfig, seed: int, eos: int | None) -> "SpanRule | None":
        return cls(objective, seed, eos) if has_spans(objective) else None

    def __call__(self, sample: Sample, epoch: int) -> Sample:
        """Nothing in a span is predicted but its first token, which the position before cannot see."""
        if self.objective.name is Objective.prefix_lm:
            prompt = int(sample.supervised.argmax())
            return replace(sample, spans=((0, prompt),)) if prompt > 1 else sample
        # Seeded by the tokens, so that a sample has the same spans on any rank and wherever it is stored.
        rng = np.random.default_rng([self.seed, epoch, zlib.crc32(sample.input_ids.tobytes())])
        ends = sorted({0, *(np.flatnonzero(sample.input_ids == self.eos) + 1).tolist(), len(sample)})
        spans = tuple(span for start, end in itertools.pairwise(ends) for span in self._draw(start, end, rng))
        supervised = sample.supervised.copy()
        for start, end in spans:
            supervised[start + 1 : end] = False
        return Sample(sample.input_ids, supervised, spans) if supervised.any() else sample

    def _draw(self, start: int, end: int, rng: np.random.Generator) -> list[tuple[int, int]]:
        """Within one document, and short of its last token, so that each span has a token to predict."""
        lengths: list[int] = []
        left = min(int(self.objective.span_share * (end - start)), end - start - 1)
        while left >= 2:
            lengths.append(min(int(rng.integers(2, self.objective.span_length + 1)), left))
            left -= lengths[-1]
        sizes = rng.permutation(np.array(lengths, dtype=np.int64))
        outside = np.sort(rng.integers(0, end - start - sizes.sum(), len(sizes)))  # the tokens before each, in no span
        stops = start + outside + sizes.cumsum()
        return list(zip((stops - sizes).tolist(), stops.tolist(), strict=True))
