"""The functions through which transformers' hybrid models mix tokens.

Each `modeling_*.py` has its own copies as globals, and looks them up at every call. They are not a public API, so the
start-up check compares every hooked model with its own forward pass.
"""

import sys
from types import ModuleType

from torch import nn

CONVOLUTION = "causal_conv1d_fn"
GATED_DELTA_RULE = "torch_chunk_gated_delta_rule"
KIMI_DELTA_ATTENTION = "chunk_kimi_delta_attention"
MAMBA2_SCAN = "mamba2_chunk_scan"
MAMBA2_FUSED_LAYER = "mamba2_split_conv1d_scan_combined"
"""Where this returns None, the layer calls the convolution and the scan."""
MAMBA1_SCAN = "mamba_selective_scan"


def modeling_files(model: nn.Module) -> set[ModuleType]:
    names = {type(module).__module__ for module in model.modules()}
    return {sys.modules[name] for name in names if ".modeling_" in name}
