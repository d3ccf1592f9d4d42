"""This module computes the matrix products of the linear layers and the head, for use where autograd is off.

On a CPU torch sends fp32 products to MKL, which leaves AVX-512 unused on AMD's processors; oneDNN uses it. The choice
follows from the processor and not from a timing, so that a run repeats exactly.
"""

import functools
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from app.model.kernels.switch import active

# Under this many multiplications, oneDNN's cost per call outweighs its speed.
_LEAST_WORK = 2**22


def _cpu_info() -> str:
    path = Path("/proc/cpuinfo")
    return path.read_text() if path.exists() else ""


@functools.cache
def prefers_onednn() -> bool:
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return torch.backends.mkldnn.is_available() and has_avx512 and "AuthenticAMD" in _cpu_info()


@functools.cache
def has_native_bf16() -> bool:
    """Tell whether the CPU has bf16 instructions. Without them, a bf16 matmul is slower than an fp32 one."""
    return torch.backends.mkldnn.is_available() and "bf16" in _cpu_info()


def _uses_onednn(left: Tensor, right: Tensor, work: int) -> bool:
    return (
        left.is_cpu
        and left.dtype is right.dtype is torch.float32
        and not torch.is_autocast_enabled("cpu")
        and work >= _LEAST_WORK
        and active().linear == "onednn"
    )


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `F.linear(left, right, bias)`."""
    if _uses_onednn(left, right, left.numel() * len(right)):
        return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")
    return F.linear(left, right, bias)


def weight_gradient(grad: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
    """Return `grad.T @ inputs`, which has the shape of `weight`."""
    if _uses_onednn(grad, inputs, len(grad) * weight.numel()):
        return torch.ops.aten.mkldnn_linear_backward_weights(grad.to_mkldnn(), inputs.to_mkldnn(), weight, False)[0]
    return grad.T @ inputs


def add_weight_gradient(total: Tensor | None, grad: Tensor, inputs: Tensor) -> Tensor:
    """Add `grad.T @ inputs` to an fp32 total in one matmul, so the product is never stored or rounded to bf16."""
    if grad.dtype is torch.float32:
        return grad.T @ inputs if total is None else total.addmm_(grad.T, inputs)
    if total is None:
        return torch.mm(grad.T, inputs, out_dtype=torch.float32)
    return torch.addmm(total, grad.T, inputs, out_dtype=torch.float32, out=total)
