"""Tells the token mixers which micro-batch they are in.

They are plain functions that a model calls, and many models do not pass keyword arguments on to them. So the
micro-batch is announced here, for the length of a forward pass and again while a layer is recomputed.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor

from app.batching.microbatch import MicroBatch

T = TypeVar("T")

AllToAll = Callable[[Tensor, Sequence[int], Sequence[int]], Tensor]
"""From rows, and how many go to and come from each rank of the CP group, to the rows received."""


@dataclass
class Observed:
    """What the layers asked for, for the start-up check."""

    windows: set[int | None] = field(default_factory=set)
    """One for each kind of attention layer that ran."""
    recurrent: bool = False
    """Whether a convolution or a scan ran."""
    unknown: set[str] = field(default_factory=set)
    """Arguments of attention that Spanloom does not follow."""
    slow: set[str] = field(default_factory=set)
    """Warnings of a slower route."""


@dataclass(frozen=True)
class MixerContext:
    batch: MicroBatch
    all_to_all: AllToAll | None = None
    """Needed only under context parallelism."""
    observed: Observed = field(default_factory=Observed)
    kept_attention: list[Any] | None = None
    """In a checkpointed layer that does not recompute attention, the results of its first forward pass."""
    recomputing: bool = False
    _derived: dict[Hashable, Any] = field(default_factory=dict)

    def derived(self, key: Hashable, derive: Callable[[], T]) -> T:
        """Something that all layers share, such as an index on the device."""
        if key not in self._derived:
            self._derived[key] = derive()
        return self._derived[key]


_current: MixerContext | None = None


def current() -> MixerContext | None:
    """None wherever the model runs as it would without Spanloom, as in generation."""
    return _current


@contextmanager
def following(context: MixerContext | None) -> Iterator[None]:
    global _current
    before, _current = _current, context
    try:
        yield
    finally:
        _current = before
