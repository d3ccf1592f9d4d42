"""fp32 matrix products on the CPU, through whichever of torch's two libraries is faster there.

torch sends them to MKL, which leaves AVX-512 unused on AMD's processors; oneDNN uses it. The choice follows
from the processor and not from a timing, so that a run repeats exactly.
"""

import functools
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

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
        and prefers_onednn()
    )


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear(left, right, bias)`, for use where autograd is off."""
    if _pays(left, right, left.numel() * len(right)):
        return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")
    return F.linear(left, right, bias)


def weight_gradient(grad: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
    """`grad.T @ inputs`, for use where autograd is off. `weight` gives the result's shape."""
    if _pays(grad, inputs, len(grad) * weight.numel()):
        return torch.ops.aten.mkldnn_linear_backward_weights(grad.to_mkldnn(), inputs.to_mkldnn(), weight, False)[0]
    return grad.T @ inputs


# Operators of their own, which torch.compile leaves as they are.
@torch.library.custom_op("spanloom::linear", mutates_args=())
def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return product(inputs, weight, bias)


_weight_gradient = torch.library.custom_op("spanloom::weight_gradient", weight_gradient, mutates_args=())
_weight_gradient.register_fake(lambda grad, inputs, weight: weight.new_empty(weight.shape))


def _shape(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return inputs.new_empty(*inputs.shape[:-1], weight.shape[0])


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    inputs, weight = ctx.saved_tensors
    rows, grad_rows = inputs.flatten(0, -2), grad.flatten(0, -2)
    wanted = (*ctx.needs_input_grad, False)
    return (
        _linear(grad, weight.T, None) if wanted[0] else None,
        _weight_gradient(grad_rows, rows, weight) if wanted[1] else None,
        grad_rows.sum(dim=0) if wanted[2] else None,
    )


_linear.register_fake(_shape)
_linear.register_autograd(_backward, setup_context=_save)


class OneDnnLinear(nn.Linear):
    """For fp32 on the CPU only."""

    def forward(self, input: Tensor) -> Tensor:
        return _linear(input, self.weight, self.bias) if input.ndim > 1 else super().forward(input)
