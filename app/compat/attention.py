"""This module wraps torch's fused attention kernels, with the forward and backward passes as separate calls."""

import importlib.util
import warnings

import torch
from torch import Tensor
from torch.nn import attention
from torch.torch_version import TorchVersion

_TORCH = TorchVersion(torch.__version__)
# torch's name for each FlashAttention maps to its package, and to the module that torch imports from the package.
_FLASH_PACKAGES = {"FA3": ("flash-attn-3", "flash_attn_interface"), "FA4": ("flash-attn-4", "flash_attn.cute")}
_flash_in_use: str | None = None

FLASH_LSE_IS_PADDED = torch.version.hip is not None and _TORCH < "2.13"
"""On ROCm before torch 2.13, FlashAttention's log-sum-exp is [segments, heads, longest], and not [heads, tokens]."""

# These take [1, heads, tokens, dim]. The first also returns the log-sum-exp, which the second needs.
cpu_flash_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
cpu_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
softmax_backward = torch.ops.aten._softmax_backward_data

Offsets = tuple[Tensor, Tensor, int, int]
"""A variable-length kernel takes these as `cu_seq_q`, `cu_seq_k`, `max_q` and `max_k`."""


def flash_obstacle(name: str) -> str | None:
    """Return what keeps torch from running "FA3" or "FA4", as a clause that follows "since"."""
    package, module = _FLASH_PACKAGES[name]
    if _TORCH < "2.13":
        return "it needs torch 2.13"
    try:
        is_installed = importlib.util.find_spec(module) is not None
    except ImportError:  # the module's parent package is missing
        is_installed = False
    return None if is_installed else f"{package} is not installed"


def use_flash(name: str | None) -> None:
    """Send torch's FlashAttention operators to "FA3" or "FA4", or with None to its own FlashAttention 2."""
    global _flash_in_use
    if name != _flash_in_use:
        if _flash_in_use is not None:
            attention.restore_flash_attention_impl()
        _flash_in_use = None
        if name is not None:
            with warnings.catch_warnings(action="ignore"):  # torch warns that it overrides its own kernels
                attention.activate_flash_attention_impl(name)
            _flash_in_use = name


def flash_forward(
    query: Tensor, key: Tensor, value: Tensor, offsets: Offsets, scale: float, window: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exp.

    This is the operator under `varlen_attn`. From torch 2.14 that function may choose cuDNN, for either pass alone.
    """
    settings = {"scale": scale, "window_size_left": window[0], "window_size_right": window[1]}
    found = torch.ops.aten._flash_attention_forward(
        query, key, value, *offsets, 0.0, window == (-1, 0), False, **settings
    )
    return found[0], found[1]


def flash_backward(
    grad: Tensor, saved: tuple[Tensor, ...], offsets: Offsets, scale: float, window: tuple[int, int]
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the query, key and value. `saved` holds those three, the output and the log-sum-exp."""
    settings = {"scale": scale, "window_size_left": window[0], "window_size_right": window[1]}
    random_state = _no_dropout(grad), torch.empty(0, device=grad.device)
    return torch.ops.aten._flash_attention_backward(
        grad, *saved, *offsets, 0.0, window == (-1, 0), *random_state, **settings
    )


def caches_cudnn_plans() -> bool:
    """Tell whether cuDNN's variable-length attention caches its plans. Older versions build one for every call."""
    return _TORCH >= "2.16" and (torch.backends.cudnn.version() or 0) >= 91800


def cudnn_forward(query: Tensor, key: Tensor, value: Tensor, offsets: Offsets, scale: float) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exp of causal attention, whose diagonal starts at the top left."""
    found = torch.ops.aten._cudnn_attention_forward(query, key, value, None, *offsets, True, 0.0, True, scale=scale)
    return found[0], found[1]


def cudnn_backward(
    grad: Tensor, saved: tuple[Tensor, ...], offsets: Offsets, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the query, key and value. `saved` holds those three, the output and the log-sum-exp."""
    seed = _no_dropout(grad)
    return torch.ops.aten._cudnn_attention_backward(grad, *saved, seed, seed, None, *offsets, 0.0, True, scale=scale)


def _no_dropout(beside: Tensor) -> Tensor:
    return torch.zeros(2, dtype=torch.uint64, device=beside.device)


def efficient_varlen(query: Tensor, key: Tensor, value: Tensor, offsets: Offsets, scale: float, causal: bool) -> Tensor:
    """Run SDPA's memory-efficient kernel, as torch does for jagged tensors. Autograd can differentiate it."""
    mask = 2 if causal else 0  # 2 aligns the diagonal to the bottom right
    batched = (tensor.contiguous()[None] for tensor in (query, key, value))
    return torch.ops.aten._efficient_attention_forward(*batched, None, *offsets, 0.0, mask, True, scale=scale)[0][0]
