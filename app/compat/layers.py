"""This module wraps the private names that transformers has for experts, convolutions and scans."""

import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor, nn

CONVOLUTION = "causal_conv1d_fn"
GATED_DELTA_RULE = "torch_chunk_gated_delta_rule"
KIMI_DELTA_ATTENTION = "chunk_kimi_delta_attention"
MAMBA2_SCAN = "mamba2_chunk_scan"
MAMBA1_SCAN = "mamba_selective_scan"
FUSED_LAYERS = ("mamba2_split_conv1d_scan_combined", "mamba_inner_fn")
"""If one of these fused functions returns None, the layer calls the convolution and the scan separately."""
SCAN_PACKAGES = ("fla", "mamba_ssm", "causal_conv1d")
"""On CUDA, transformers' convolutions and scans call one of these packages if it is installed."""


def in_plain_torch(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the modeling file's own code, without the wrappers that prefer a package's or the hub's kernel."""
    if isinstance(function, nn.Module):  # the package `kernels` wraps functions in modules
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func", function)
    return inspect.unwrap(function)


def modeling_files(model: nn.Module) -> set[ModuleType]:
    names = {type(module).__module__ for module in model.modules()}
    return {sys.modules[name] for name in names if ".modeling_" in name}


def set_experts_function(experts: Any, name: str, function: Callable[..., Tensor]) -> None:
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register(name, function)
    experts.config._experts_implementation = name


def own_loop(experts: Any) -> Callable[..., Tensor]:
    """Return the class's own forward pass, which takes one expert at a time, as an unbound function."""
    return type(experts).forward.__wrapped__


def activate(experts: Any, projected: Tensor) -> Tensor:
    """Apply the activation, gated or not, that lies between an expert's two projections."""
    return experts._apply_gate(projected) if experts.has_gate else experts.act_fn(projected)


def normalize_output(experts: Any, output: Tensor, expert_ids: Tensor) -> Tensor:
    has_norm = getattr(experts, "has_post_expert_norm", False)
    return experts._apply_post_expert_norm(output, expert_ids) if has_norm else output


def grouped_mm(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Run torch's grouped matmul, or a loop on a device that lacks it. `matrices` are [groups, in, out]."""
    from transformers.integrations.moe import _grouped_mm

    return _grouped_mm(rows, matrices, offs=ends)
