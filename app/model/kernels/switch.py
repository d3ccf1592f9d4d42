"""Says which routes are in force, and records what they are called with.

Every swapped-in function asks here at each call. Outside `using`, the plain routes are in force, so a reference pass
runs no kernel. The switch is a global and not a thread's own, since autograd has other threads on a GPU.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from app.config.routes import PLAIN, Routes


@dataclass(frozen=True)
class Example:
    """One call of a function or a module, which a proof repeats."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)


Examples = dict[str, dict[Hashable, Example]]
"""For each part of a step, one example of each kind of call."""

_active = PLAIN
_examples: Examples | None = None


def active() -> Routes:
    return _active


@contextmanager
def using(routes: Routes) -> Iterator[None]:
    """Put the routes in force. A backward pass must lie inside this, as its forward pass did."""
    global _active
    before, _active = _active, routes
    try:
        yield
    finally:
        _active = before


@contextmanager
def recording() -> Iterator[Examples]:
    global _examples
    _examples = {}
    try:
        yield _examples
    finally:
        _examples = None


def record(part: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Keep this call as an example, unless an earlier one had the same shapes and settings."""
    if not torch.compiler.is_compiling() and _examples is not None:
        kind = function, repr(tree_map_only(Tensor, lambda tensor: (tensor.shape, tensor.dtype), (args, kwargs)))
        _examples.setdefault(part, {}).setdefault(kind, Example(function, args, kwargs))
