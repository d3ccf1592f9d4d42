"""The functions through which transformers' hybrid models mix tokens.

Each `modeling_*.py` has its own copies as globals, and looks them up at every call. They are not a public API, so the
start-up check compares every hooked model with its own forward pass.
"""

import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import nn

CONVOLUTION = "causal_conv1d_fn"
GATED_DELTA_RULE = "torch_chunk_gated_delta_rule"
KIMI_DELTA_ATTENTION = "chunk_kimi_delta_attention"
MAMBA2_SCAN = "mamba2_chunk_scan"
MAMBA1_SCAN = "mamba_selective_scan"
FUSED_LAYERS = ("mamba2_split_conv1d_scan_combined", "mamba_inner_fn")
"""Where one of these returns None, the layer calls the convolution and the scan."""
SCAN_PACKAGES = ("fla", "mamba_ssm", "causal_conv1d")
"""On CUDA, each function calls one of these if it is installed."""


def in_plain_torch(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the modeling file's own code, without the wrappers that prefer a package's or the hub's kernel."""
    if isinstance(function, nn.Module):  # which the package `kernels` makes of a function
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func", function)
    return inspect.unwrap(function)


def modeling_files(model: nn.Module) -> set[ModuleType]:
    names = {type(module).__module__ for module in model.modules()}
    return {sys.modules[name] for name in names if ".modeling_" in name}
