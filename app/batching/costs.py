"""Estimated work, in units of one token through the layers' matrices."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from app.batching.prefix_tree import Ints


@dataclass(frozen=True)
class Costs:
    per_key: float = 0.0
    """Of one token attending to one more."""
    per_target: float = 0.0
    """Of the output layer at one position."""

    def of_tokens(self, start: Ints | int, end: Ints) -> NDArray[np.float64]:
        """Of a sample's positions from `start` to `end`, each of which attends to all before it."""
        return (end - start) * (1 + self.per_key * (end + start + 1) / 2)
