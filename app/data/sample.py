"""What a record becomes: token ids, and which of them are trained."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

IGNORE = -100


@dataclass(frozen=True)
class Sample:
    """Unshifted and unpadded. Nothing predicts the first token, so it is never supervised."""

    input_ids: NDArray[np.int32]
    supervised: NDArray[np.bool_]
    spans: tuple[tuple[int, int], ...] = ()
    """The start and end of each bidirectional span, whose tokens all see each other."""
    weights: NDArray[np.float32] | None = None
    """By which each token's loss is scaled. None if all are 1."""

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def span_ends(self) -> NDArray[np.int64]:
        """For each token, where its span ends; 0 if it is in none."""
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
"""From a sample and an epoch to that sample with its bidirectional spans. It must be picklable."""


@dataclass(frozen=True)
class Draft:
    """A sample before the length limit, with the token count at the end of each of its answers."""

    sample: Sample
    answer_ends: tuple[int, ...]
    stop_ids: frozenset[int]

    @property
    def first_trained_end(self) -> int:
        """The least length at which one of its answers is kept whole."""
        first = int(self.sample.supervised.argmax())
        return min((end for end in self.answer_ends if end > first), default=len(self.sample))
