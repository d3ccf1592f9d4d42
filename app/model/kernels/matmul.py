"""The matrix products under the linear layers and the head, for use where autograd is off.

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


@functools.cache
def prefers_onednn() -> bool:
    processor = Path("/proc/cpuinfo")
    return (
        torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and processor.exists()
        and "AuthenticAMD" in processor.read_text()
    )


@functools.cache
def has_native_bf16() -> bool:
    """Whether the CPU has instructions for bf16 products. Without them, those are slower than fp32 ones."""
    processor = Path("/proc/cpuinfo")
    return torch.backends.mkldnn.is_available() and processor.exists() and "bf16" in processor.read_text()


def _pays(left: Tensor, right: Tensor, work: int) -> bool:
    return (
        left.is_cpu
        and left.dtype is right.dtype is torch.float32
        and not torch.is_autocast_enabled("cpu")
        and work >= _LEAST_WORK
        and active().linear == "onednn"
    )


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `F.linear(left, right, bias)`."""
    if _pays(left, right, left.numel() * len(right)):
        return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")
    return F.linear(left, right, bias)


def weight_gradient(grad: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
    """Return `grad.T @ inputs`, which has the shape of `weight`."""
    if _pays(grad, inputs, len(grad) * weight.numel()):
        return torch.ops.aten.mkldnn_linear_backward_weights(grad.to_mkldnn(), inputs.to_mkldnn(), weight, False)[0]
    return grad.T @ inputs


def add_weight_gradient(total: Tensor | None, grad: Tensor, inputs: Tensor) -> Tensor:
    """Add `grad.T @ inputs` to an fp32 total inside the product, which is thus never rounded to bf16 or stored."""
    if grad.dtype is torch.float32:
        return grad.T @ inputs if total is None else total.addmm_(grad.T, inputs)
    if total is None:
        return torch.mm(grad.T, inputs, out_dtype=torch.float32)
    return torch.addmm(total, grad.T, inputs, out_dtype=torch.float32, out=total)
