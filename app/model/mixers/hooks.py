"""This module hooks Spanloom's convolution and scans into a hybrid model's modeling file, so no file is copied."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from app.compat import layers as names
from app.model.kernels.opaque import opaque
from app.model.kernels.switch import active, record
from app.model.mixers.context import current
from app.model.mixers.convolution import convolve
from app.model.mixers.scan import delta_rule, mamba2

# Each replacement names the argument whose shape its output has. None marks a scan that cannot follow a segment tree.
_OURS: dict[str, tuple[Callable[..., Tensor], str] | None] = {
    names.CONVOLUTION: (convolve, "hidden_states"),
    names.GATED_DELTA_RULE: (functools.partial(delta_rule, "gated_delta_rule"), "value"),
    names.KIMI_DELTA_ATTENTION: (functools.partial(delta_rule, "kda"), "value"),
    names.MAMBA2_SCAN: (mamba2, "hidden_states"),
    names.MAMBA1_SCAN: None,
}
_installed: set[Callable[..., Any]] = set()


def install_hooks(model: nn.Module) -> None:
    """Hook the convolutions and scans. Outside a pass over a segment tree, a hook calls the function it replaced."""
    for file in names.modeling_files(model):
        for name in (*_OURS, *names.FUSED_LAYERS):
            if (stock := getattr(file, name, None)) is not None and stock not in _installed:
                setattr(file, name, hook := _hook(name, stock) if name in _OURS else _unfused)
                _installed.add(hook)


def _unfused(*_: Any, **__: Any) -> None:
    """Make the layer call its convolution and its scan one by one, as the hooks and the proofs need."""


def _hook(name: str, stock: Callable[..., Any]) -> Callable[..., Any]:
    plain = names.in_plain_torch(stock)

    def models_own(*args: Any, **kwargs: Any) -> Any:
        return (plain if active().scan == "torch" else stock)(*args, **kwargs)

    over_tree = None if (entry := _OURS[name]) is None else _over_tree(name, models_own, *entry)

    def hook(*args: Any, **kwargs: Any) -> Any:
        record("scan", hook, *args, **kwargs)
        return (models_own if over_tree is None or current() is None else over_tree)(*args, **kwargs)

    return hook


def _over_tree(name: str, stock: Callable[..., Any], ours: Callable[..., Tensor], like: str) -> Callable[..., Any]:
    parameters = tuple(inspect.signature(ours).parameters)[2:]
    is_delta_rule = name in (names.GATED_DELTA_RULE, names.KIMI_DELTA_ATTENTION)

    def mix(**arguments: Any) -> Tensor:
        context = current()
        assert context is not None
        context.observed.recurrent = True
        return ours(context, stock, **arguments)

    as_operator = opaque(mix, like)  # a tree differs from batch to batch, and would be compiled anew for each

    def function(*args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(parameters, args, strict=False))
        arguments |= {key: kwargs[key] for key in parameters if key in kwargs}
        output = (as_operator if torch.compiler.is_compiling() else mix)(**arguments)
        return (output, None) if is_delta_rule or kwargs.get("return_final_states") else output

    return function
