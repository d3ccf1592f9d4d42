"""This module wraps the private names of torch that custom operators and compiled layers need."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch._C import DispatchKey

_AUTOGRAD = ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView")


@contextmanager
def with_autograd() -> Iterator[None]:
    """Turn autograd on inside a custom operator. What it saves is hidden from any checkpoint around the operator."""
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in _AUTOGRAD:
        excluded = excluded.remove(getattr(DispatchKey, key))
    with (
        torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
        torch.enable_grad(),
    ):
        yield


def version(tensor: Tensor) -> int:
    """Return a number that rises whenever one of torch's operators changes the tensor in place."""
    return tensor._version


def configure_compiler() -> None:
    """Make one graph serve every length, and leave room for a graph for each kind of layer."""
    from torch._dynamo import config as dynamo
    from torch.fx.experimental import _config as shapes

    dynamo.specialize_float = True  # a model's floats, such as a norm's epsilon, never change
    dynamo.recompile_limit = max(dynamo.recompile_limit, 32)
    shapes.use_duck_shape = False  # otherwise a length that happens to equal a width stays tied to it
