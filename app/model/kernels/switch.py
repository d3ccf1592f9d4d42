"""This module tracks which routes are active, and records their calls for the start-up proofs.

Every swapped-in function reads `active()` at each call. Outside `using`, the plain routes are active, so a reference
pass runs no kernel. The switch is global and not thread-local, since autograd runs in other threads on a GPU.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from app.config.execution import PLAIN, Routes


@dataclass(frozen=True)
class Example:
    """An example is one recorded call of a function or a module, which a proof repeats."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)


Examples = dict[str, dict[Hashable, Example]]
"""Each part of a step maps to one example of each kind of call."""

_active = PLAIN
_examples: Examples | None = None


def active() -> Routes:
    return _active


@contextmanager
def using(routes: Routes) -> Iterator[None]:
    """Activate the routes. A backward pass must run under the same routes as its forward pass."""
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
