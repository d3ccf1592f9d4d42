"""This module estimates compute cost, in units of one token's pass through the layers' weight matrices."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from app.batching.prefix_tree import Ints


@dataclass(frozen=True)
class ModelSizes:
    """One token passes through layers of these sizes. An error costs time or spoils an estimate, but never accuracy."""

    layers: int
    hidden: int
    queries: int
    keys: int
    inner: int
    """The intermediate size is the MLP's, or the sum over all the experts that a token is routed to."""
    experts: int
    """Each token is routed to this many experts, or to 0 in a dense model."""
    vocabulary: int


@dataclass(frozen=True)
class TowerSizes:
    """Each patch of an image passes through all of a vision tower's parameters."""

    parameters: int
    hidden: int
    patch_values: int
    """A patch has this many pixel values."""
    trains: bool


@dataclass(frozen=True)
class Costs:
    per_key: float = 0.0
    """A token costs this much more for each key that it attends to."""
    per_target: float = 0.0
    """The output layer costs this much at each supervised position."""
    per_image_value: float = 0.0
    """The vision tower costs this much for each of an image's pixel values."""

    @classmethod
    def of(cls, sizes: ModelSizes, tower: TowerSizes | None = None) -> "Costs":
        """Derive the costs from a model's sizes, assuming a gated MLP."""
        layer = sizes.hidden * (2 * (sizes.queries + sizes.keys) + 3 * sizes.inner)
        token = layer * sizes.layers
        # A frozen tower has no backward pass, which is two thirds of the work.
        image_value = 0 if tower is None else tower.parameters / tower.patch_values / (1 if tower.trains else 3)
        return cls(2 * sizes.queries / layer, sizes.hidden * sizes.vocabulary / token, image_value / token)

    def of_tokens(self, start: Ints | int, end: Ints) -> NDArray[np.float64]:
        """Return the cost of a sample's positions from `start` to `end`, each of which attends to all before it."""
        return (end - start) * (1 + self.per_key * (end + start + 1) / 2)
