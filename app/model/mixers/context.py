"""This module tells the token mixers (attention, convolutions and scans) which micro-batch they are running on.

The mixers are plain functions that a model calls, and many models do not pass keyword arguments on to them. So the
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
"""An all-to-all takes rows, and how many go to and come from each CP rank. It returns the rows received."""


@dataclass
class Observed:
    """The mixers note here what the model's layers asked of them, for the start-up check."""

    windows: set[int | None] = field(default_factory=set)
    """Each attention layer that runs adds its sliding window, or None for full attention."""
    recurrent: bool = False
    """A convolution or a scan sets this flag when it runs."""
    unknown: set[str] = field(default_factory=set)
    """Attention was given tensor arguments with these names, which Spanloom does not apply."""
    slow: set[str] = field(default_factory=set)
    """Each fallback to a slower route adds a warning."""


@dataclass(frozen=True)
class MixerContext:
    batch: MicroBatch
    all_to_all: AllToAll | None = None
    """Only context parallelism needs the all-to-all."""
    observed: Observed = field(default_factory=Observed)
    kept_attention: list[Any] | None = None
    """A checkpointed layer that does not recompute attention keeps the results of its first forward pass here."""
    recomputing: bool = False
    _derived: dict[Hashable, Any] = field(default_factory=dict)

    def derived(self, key: Hashable, derive: Callable[[], T]) -> T:
        """Compute a value once and cache it for all layers, such as an index on the device."""
        if key not in self._derived:
            self._derived[key] = derive()
        return self._derived[key]


_current: MixerContext | None = None


def current() -> MixerContext | None:
    """Return the current context, or None where the model runs as it would without Spanloom, as in generation."""
    return _current


@contextmanager
def following(context: MixerContext | None) -> Iterator[None]:
    global _current
    before, _current = _current, context
    try:
        yield
    finally:
        _current = before
