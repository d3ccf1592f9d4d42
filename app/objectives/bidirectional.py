"""`objective=prefix_lm` and `objective=semi_causal`: cross-entropy, with some spans read in both directions.

Nothing in a span is predicted but its first token, which the position before it cannot see.
"""

import itertools
import zlib
from dataclasses import replace

import numpy as np

from app.data.sample import Sample
from app.objectives.sft import CrossEntropy


class PrefixLm(CrossEntropy):
    """The prompt is one span."""

    bidirectional = True
    can_generate = False

    def with_spans(self, sample: Sample, seed: int, epoch: int, eos: int | None) -> Sample:
        prompt = int(sample.supervised.argmax())
        return replace(sample, spans=((0, prompt),)) if prompt > 1 else sample


class SemiCausal(CrossEntropy):
    """Random spans of 2 to `span_length` tokens take up to `span_share` of each document."""

    bidirectional = True

    def __init__(self, span_length: int, span_share: float) -> None:
        self._span_length, self._span_share = span_length, span_share

    def with_spans(self, sample: Sample, seed: int, epoch: int, eos: int | None) -> Sample:
        # Seeded by the tokens, so that a sample has the same spans on any rank and wherever it is stored.
        rng = np.random.default_rng([seed, epoch, zlib.crc32(sample.input_ids.tobytes())])
        document_bounds = sorted({0, *(np.flatnonzero(sample.input_ids == eos) + 1).tolist(), len(sample)})
        spans = tuple(
            span for start, end in itertools.pairwise(document_bounds) for span in self._draw(start, end, rng)
        )
        supervised = sample.supervised.copy()
        for start, end in spans:
            supervised[start + 1 : end] = False
        return replace(sample, supervised=supervised, spans=spans) if supervised.any() else sample

    def _draw(self, start: int, end: int, rng: np.random.Generator) -> list[tuple[int, int]]:
        """Within one document, and short of its last token, so that each span has a token to predict."""
        lengths: list[int] = []
        left = min(int(self._span_share * (end - start)), end - start - 1)
        while left >= 2:
            lengths.append(min(int(rng.integers(2, self._span_length + 1)), left))
            left -= lengths[-1]
        sizes = rng.permutation(np.array(lengths, dtype=np.int64))
        outside = np.sort(rng.integers(0, end - start - sizes.sum(), len(sizes)))  # the tokens before each, in no span
        stops = start + outside + sizes.cumsum()
        return list(zip((stops - sizes).tolist(), stops.tolist(), strict=True))
