"""This module hides Python code and objects from the compiler, inside custom operators.

An operator takes and returns only tensors and constants. To pass an object to its backward pass it returns a handle, a
tensor of one element, which autograd saves like any other. The object lives as long as the handle's memory does, so
activation checkpointing drops it and makes it again.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from app.compat.operators import with_autograd

_held: weakref.WeakKeyDictionary[torch.UntypedStorage, Any] = weakref.WeakKeyDictionary()


def blank_handle(beside: Tensor) -> Tensor:
    """Return a handle with no object attached, as an operator's fake implementation must."""
    return beside.new_empty(1, dtype=torch.uint8)


def make_handle(beside: Tensor, contents: object) -> Tensor:
    handle = blank_handle(beside)
    _held[handle.untyped_storage()] = contents
    return handle


def from_handle(handle: Tensor) -> Any:
    return _held[handle.untyped_storage()]


_functions: list[Callable[..., Tensor]] = []
# Each entry is one kind of call: an index into `_functions`, the names of its tensors, and its other arguments.
_calls: list[tuple[int, tuple[str, ...], tuple[tuple[str, Any], ...]]] = []


def opaque(function: Callable[..., Tensor], like: str) -> Callable[..., Tensor]:
    """Hide a function from the compiler. It takes tensors and constants by name, and returns the shape of `like`."""
    number = len(_functions)
    _functions.append(function)

    def call(**arguments: Any) -> Tensor:
        names = (like, *(name for name, value in arguments.items() if isinstance(value, Tensor) and name != like))
        constants = tuple((name, value) for name, value in arguments.items() if name not in names)
        return _forward([arguments[name] for name in names], _call_number(number, names, constants))[0]

    return call


@torch.compiler.assume_constant_result
def _call_number(function: int, names: tuple[str, ...], constants: tuple[tuple[str, Any], ...]) -> int:
    if (call := (function, names, constants)) not in _calls:
        _calls.append(call)
    return _calls.index(call)


@torch.library.custom_op("spanloom::opaque", mutates_args=())
def _forward(tensors: list[Tensor], call: int) -> tuple[Tensor, Tensor]:
    """Return the result, and a handle for the autograd graph that led to it.

    That graph has its own copies of the inputs and of the result, since compiled code reuses their memory.
    """
    number, names, constants = _calls[call]
    function = functools.partial(_functions[number], **dict(constants))
    with with_autograd():
        leaves = [tensor.detach().clone().requires_grad_(tensor.is_floating_point()) for tensor in tensors]
        result = function(**dict(zip(names, leaves, strict=True)))
    return torch.empty_like(tensors[0]).copy_(result.detach()), make_handle(tensors[0], (result, leaves))


@torch.library.custom_op("spanloom::opaque_backward", mutates_args=())
def _backward(grad: Tensor, handle: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    result, leaves = from_handle(handle)
    with with_autograd():
        torch.autograd.backward(result, grad.to(result.dtype))
    pairs = zip(tensors, leaves, strict=True)
    return [torch.zeros_like(t) if leaf.grad is None else torch.empty_like(t).copy_(leaf.grad) for t, leaf in pairs]


def _save(ctx: Any, inputs: tuple[list[Tensor], int], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1], *inputs[0])


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[list[Tensor], None]:
    handle, *tensors = ctx.saved_tensors
    return _backward(grad, handle, tensors), None


_forward.register_fake(lambda tensors, call: (torch.empty_like(tensors[0]), blank_handle(tensors[0])))
_forward.register_autograd(_differentiate, setup_context=_save)
_backward.register_fake(lambda grad, handle, tensors: [torch.empty_like(tensor) for tensor in tensors])
