"""Puts Spanloom's convolution and scans where a hybrid model looks for its own. No model file is copied."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from app.compat import mixers as names
from app.model.mixers.context import current
from app.model.mixers.convolution import convolve
from app.model.mixers.scan import delta_rule, mamba2

_OURS: dict[str, Callable[..., Any]] = {
    names.CONVOLUTION: convolve,
    names.GATED_DELTA_RULE: functools.partial(delta_rule, "gated_delta_rule"),
    names.KIMI_DELTA_ATTENTION: functools.partial(delta_rule, "kda"),
    names.MAMBA2_SCAN: mamba2,
    names.MAMBA2_FUSED_LAYER: lambda *_, **__: None,
}
_installed: set[Callable[..., Any]] = set()


def install_hooks(model: nn.Module) -> None:
    """Outside Spanloom's own forward pass, each hook calls the function that it replaced."""
    for file in names.modeling_files(model):
        for name, ours in _OURS.items():
            if (stock := getattr(file, name, None)) is not None and stock not in _installed:
                setattr(file, name, hook := _hook(stock, ours))
                _installed.add(hook)


def _hook(stock: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    @torch.compiler.disable  # a tree differs from batch to batch, and would be compiled anew for each
    def hook(*arguments: Any, **options: Any) -> Any:
        if (context := current()) is None:
            return stock(*arguments, **options)
        context.observed.recurrent = True
        return ours(context, stock, *arguments, **options)

    return hook
