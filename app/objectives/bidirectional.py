"""`objective=prefix_lm` and `objective=semi_causal` train on cross-entropy, with bidirectional attention in some spans.

Only the first token of a span is predicted, since the position before it cannot see into the span.
"""

import itertools
import zlib
from dataclasses import replace

import numpy as np

from app.config import DatasetConfig, DatasetKind
from app.data.sample import Sample
from app.messages import UserError
from app.objectives.base import require_setting
from app.objectives.sft import CrossEntropy


class PrefixLm(CrossEntropy):
    """The whole prompt is one bidirectional span."""

    bidirectional = True
    can_generate = False

    def check_dataset(self, dataset: DatasetConfig) -> None:
        if dataset.kind is DatasetKind.text or dataset.plain_text or dataset.token_type is not None:
            raise UserError("prefix_lm needs a prompt, and plain text has none. Add objective=semi_causal.")
        if dataset.train_on.prompts:
            raise UserError("prefix_lm cannot train on its bidirectional prompt. Add dataset.train_on.prompts=false.")

    def with_spans(self, sample: Sample, seed: int, epoch: int, eos: int | None) -> Sample:
        prompt = int(sample.supervised.argmax())
        return replace(sample, spans=((0, prompt),)) if prompt > 1 else sample


class SemiCausal(CrossEntropy):
    """Random spans of 2 to `span_length` tokens take up to `span_share` of each document."""

    bidirectional = True

    def __init__(self, span_length: int = 64, span_share: float = 0.25) -> None:
        require_setting("span_length", span_length, lambda n: type(n) is int and n > 1, "to a whole number, 2 or more")
        require_setting("span_share", span_share, lambda value: 0 < value < 1, "between 0 and 1")
        self._span_length, self._span_share = span_length, span_share

    def with_spans(self, sample: Sample, seed: int, epoch: int, eos: int | None) -> Sample:
        # Seeded by the tokens, so that a sample has the same spans on any rank and wherever it is stored.
        rng = np.random.default_rng([seed, epoch, zlib.crc32(sample.input_ids.tobytes())])
        document_bounds = sorted({0, *(np.flatnonzero(sample.input_ids == eos) + 1).tolist(), len(sample)})
        documents = itertools.pairwise(document_bounds)
        spans = tuple(span for start, end in documents for span in self._draw(start, end, rng))
        supervised = sample.supervised.copy()
        for start, end in spans:
            supervised[start + 1 : end] = False
        return replace(sample, supervised=supervised, spans=spans) if supervised.any() else sample

    def _draw(self, start: int, end: int, rng: np.random.Generator) -> list[tuple[int, int]]:
        """Draw the spans of one document. None covers its last token, so that each span has a token to predict."""
        lengths: list[int] = []
        left = min(int(self._span_share * (end - start)), end - start - 1)
        while left >= 2:
            lengths.append(min(int(rng.integers(2, self._span_length + 1)), left))
            left -= lengths[-1]
        sizes = rng.permutation(np.array(lengths, dtype=np.int64))
        outside = np.sort(rng.integers(0, end - start - sizes.sum(), len(sizes)))  # non-span tokens before each span
        stops = start + outside + sizes.cumsum()
        return list(zip((stops - sizes).tolist(), stops.tolist(), strict=True))
