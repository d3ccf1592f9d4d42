"""This module swaps all kernels into a model, without changing any weight or any module's class.

A swapped-in function runs plain code unless a fast route is active (see switch.py). Attention and the head depend on
the batch's layout, so `ModelWithLoss` calls them, but they read the same switch.
"""

from collections.abc import Callable, Collection, Iterator
from types import MethodType, ModuleType
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from app.compat.layers import in_plain_torch, modeling_files
from app.model.experts.function import use_own_function
from app.model.kernels import elementwise, linear
from app.model.mixers.hooks import install_hooks
from app.model.traits import ModelTraits

_ROPE = "apply_rotary_pos_emb"
_FORWARDS: dict[str, Callable[..., Any]] = {
    "linear": linear.linear_forward,
    "adapter": linear.adapter_forward,
    "norm": elementwise.norm_forward,
    "activation": elementwise.mlp_forward,
}
_wrapped_files: set[ModuleType] = set()


def swappable(model: PreTrainedModel) -> Iterator[tuple[str, nn.Module, dict[str, Any]]]:
    """Yield each module that has a fast route, with its part of the step and the attributes that the route needs."""
    for module in ModelTraits(model).backbone.modules():
        if type(module) is nn.Linear:
            yield "linear", module, {}
        elif linear.has_plain_adapter(module):
            yield "adapter", module, {}
        elif (offset := elementwise.norm_offset(module)) is not None:
            yield "norm", module, {"weight_offset": offset}
        elif activation := elementwise.gated_activation(module):
            yield "activation", module, {"gated_activation": activation}


def files_with_rope(model: PreTrainedModel) -> list[ModuleType]:
    """Return the modeling files whose RoPE has a fast route."""
    files = modeling_files(ModelTraits(model).backbone)
    return [file for file in files if hasattr(file, _ROPE) and elementwise.rotates_halves(getattr(file, _ROPE))]


def swap_in_kernels(model: PreTrainedModel, parts: Collection[str]) -> None:
    # cuDNN's dense attention plans anew for each shape, which takes about a second, and batches differ in shape.
    torch.backends.cuda.enable_cudnn_sdp(False)
    for part, module, attributes in list(swappable(model)):
        if part in parts:
            vars(module).update(attributes, forward=MethodType(_FORWARDS[part], module))
    install_hooks(model)
    for experts in ModelTraits(model).experts.values():
        use_own_function(experts)
    if "rope" in parts:
        for file in set(files_with_rope(model)) - _wrapped_files:
            setattr(file, _ROPE, elementwise.fused_rope(in_plain_torch(getattr(file, _ROPE))))
            _wrapped_files.add(file)


def swapped_part(module: nn.Module) -> str | None:
    """Return the part of the step whose fast route this module was given, if any."""
    function = getattr(vars(module).get("forward"), "__func__", None)
    return next((part for part, forward in _FORWARDS.items() if forward is function), None)
