"""A sample is what a record becomes: token ids, and a mask that says which of them are trained."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from app.data.images.image import PlacedImage

IGNORE = -100


@dataclass(frozen=True)
class Sample:
    """A sample is neither shifted nor padded. Nothing predicts its first token, so that is never supervised.

    For a model that scores samples, `supervised` marks only the last token, at which the score is read.
    """

    input_ids: NDArray[np.int32]
    supervised: NDArray[np.bool_]
    spans: tuple[tuple[int, int], ...] = ()
    """Each pair is the start and end of a bidirectional span, whose tokens all attend to each other."""
    weights: NDArray[np.float32] | None = None
    """Each token's loss is scaled by its weight. This is None if all weights are 1."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    """These are the record's values in the columns that the objective asks for, such as a label or a score."""
    images: tuple[PlacedImage, ...] = ()

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def span_ends(self) -> NDArray[np.int64]:
        """Return the end of each token's span, or 0 for a token that is in no span."""
        ends = np.zeros(len(self), dtype=np.int64)
        for start, end in self.spans:
            ends[start:end] = end
        return ends

    @property
    def supervised_weights(self) -> NDArray[np.float32]:
        if self.weights is None:
            return np.ones(np.count_nonzero(self.supervised), dtype=np.float32)
        return self.weights[self.supervised]

    @property
    def total_weight(self) -> float:
        return float(self.supervised_weights.sum(dtype=np.float64))

    @property
    def labels(self) -> NDArray[np.int32]:
        return np.where(self.supervised, self.input_ids, IGNORE)


SpanRule = Callable[[Sample, int], Sample]
"""A span rule takes a sample and an epoch, and returns the sample with its bidirectional spans. It must pickle."""


@dataclass(frozen=True)
class SampleSpec:
    """An objective uses this spec to say what it needs from the data."""

    group_size: int = 1
    """A record of this many samples is scored as a whole, in one pass. With 1, each sample is scored alone."""
    fields: Mapping[str, type] = field(default_factory=dict)
    """Each of these columns reaches the record's samples, as a value of its type."""
    span_rule: SpanRule | None = None
    field_defaults: Mapping[str, Any] = field(default_factory=dict)
    """A record that lacks one of these fields gets this value."""
    is_scored: bool = False
    """If true, a record's whole text is one sample, which is scored at its last token."""
    pad_id: int | None = None
    """A scored sample loses any of these tokens at its end, since transformers takes them for padding."""


PLAIN_SAMPLES = SampleSpec()


@dataclass(frozen=True)
class Draft:
    """A draft is a sample before the length limit is applied, with the token count at the end of each answer."""

    sample: Sample
    answer_ends: tuple[int, ...]
    stop_ids: frozenset[int]
    skipped_end: int = 0
    """If later answers were left out because they cannot fit, the last of them would end at this token count."""
    expansions: tuple[tuple[int, int], ...] = ()
    """Each pair bounds all tokens that stand for one of the sample's images, markers included. No cut may be inside."""

    @property
    def whole_length(self) -> int:
        return max(len(self.sample), self.skipped_end)

    @property
    def first_trained_end(self) -> int:
        """Return the least length that keeps one trained answer whole."""
        first = int(self.sample.supervised.argmax())
        return min((end for end in self.answer_ends if end > first), default=len(self.sample))
