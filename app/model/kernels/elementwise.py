"""This module speeds up RMSNorm, SwiGLU, GeGLU and RoPE, with Liger's kernels or else with fewer torch operators.

Model families give one name to different formulas, so code is recognised by its output on a test input, and is left
alone if no formula matches. Compiled code calls no kernel, as the compiler fuses these steps with their neighbours.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from app.model.kernels.switch import active, record
from app.model.precision import autocast

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "swiglu": F.silu,
    "geglu": functools.partial(F.gelu, approximate="tanh"),
}
# A module or function of another structure raises one of these on the test input.
_OTHER_STRUCTURE = (AttributeError, IndexError, RuntimeError, TypeError, ValueError)


def _values(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)), device="cpu")


def _matching(function: Callable[[], Any], formulas: dict[Any, Tensor]) -> Any:
    """Return the key of the formula that matches the function's output, or None."""
    try:
        with torch.no_grad():
            found = function()
        return next((key for key, wanted in formulas.items() if torch.allclose(found, wanted, 1e-5, 1e-6)), None)
    except _OTHER_STRUCTURE:
        return None


def _with_members(module: nn.Module, **members: object) -> nn.Module:
    """Return a shallow copy of the module, with the given attributes replaced."""
    changed = copy.copy(module)
    vars(changed).update(members)
    return changed


def _epsilon(norm: nn.Module) -> Any:
    return getattr(norm, "variance_epsilon", getattr(norm, "eps", None))


def norm_offset(module: nn.Module) -> float | None:
    """Return what an RMSNorm adds to its weight: 0 in Llama's and 1 in Gemma's. Any other module gives None."""
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    if not type(module).__name__.endswith("RMSNorm") or weight is None or weight.ndim != 1 or _epsilon(module) is None:
        return None
    inputs, gains = _values(1, 2, len(weight)), _values(len(weight))
    normalized = F.rms_norm(inputs, gains.shape, eps=_epsilon(module))
    formulas = {offset: normalized * (gains + offset) for offset in (0.0, 1.0)}
    return _matching(lambda: type(module).forward(_with_members(module, weight=gains), inputs), formulas)


def norm_forward(norm: Any, *args: Any, **kwargs: Any) -> Tensor:
    if active().norm == "stock" or torch.compiler.is_compiling() or len(args) != 1 or kwargs:
        return type(norm).forward(norm, *args, **kwargs)
    if active().norm == "fused":
        gains = norm.weight.float() + norm.weight_offset if norm.weight_offset else norm.weight.float()
        return _RmsNorm.apply(args[0].contiguous(), gains, _epsilon(norm))
    from liger_kernel.ops import LigerRMSNormFunction

    # The casting mode "gemma" computes in fp32 and rounds once. The incoming gradient may have other uses.
    return LigerRMSNormFunction.apply(args[0], norm.weight, _epsilon(norm), norm.weight_offset, "gemma", False)


class _RmsNorm(torch.autograd.Function):
    """On a CPU torch has no RMSNorm kernel, so this function borrows LayerNorm's. The gains are in fp32."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, gains: Tensor, epsilon: float) -> Tensor:
        lengths = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True, dtype=torch.float32)
        scales = lengths.square_().div_(len(gains)).add_(epsilon).rsqrt_()
        ctx.save_for_backward(inputs, gains, scales)
        return (inputs * scales).mul_(gains).to(inputs.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Run LayerNorm's backward pass at a mean of zero, and cancel the term that comes from subtracting the mean."""
        inputs, gains, scales = ctx.saved_tensors
        wide, wanted = grad.float().contiguous(), [True, ctx.needs_input_grad[1], False]
        d_inputs, d_gains, _ = torch.ops.aten.native_layer_norm_backward(
            wide, inputs.float(), gains.shape, torch.zeros_like(scales), scales, gains, None, wanted
        )
        with autocast(grad.device, bf16=False):
            d_inputs += (wide @ gains)[..., None] * scales / len(gains)
        return d_inputs.to(inputs.dtype), d_gains, None


def gated_activation(module: nn.Module) -> str | None:
    """Return "swiglu" or "geglu" for an MLP that is down_proj(activation(gate_proj(x)) * up_proj(x)), or else None."""
    if not {"gate_proj", "up_proj", "down_proj"} <= dict(module.named_children()).keys():
        return None
    inputs = 8 * _values(1, 2, 64)  # large enough to show a clamp
    changed = _with_members(module, gate_proj=torch.neg, up_proj=torch.abs, down_proj=torch.asinh)
    formulas = {name: (function(-inputs) * inputs.abs()).asinh() for name, function in _ACTIVATIONS.items()}
    return _matching(lambda: type(module).forward(changed, inputs), formulas)


def mlp_forward(mlp: Any, *args: Any, **kwargs: Any) -> Tensor:
    if active().activation == "stock" or torch.compiler.is_compiling() or len(args) != 1 or kwargs:
        return type(mlp).forward(mlp, *args, **kwargs)
    from liger_kernel.ops import LigerGELUMulFunction, LigerSiLUMulFunction

    function = LigerSiLUMulFunction if mlp.gated_activation == "swiglu" else LigerGELUMulFunction
    return mlp.down_proj(function.apply(mlp.gate_proj(*args), mlp.up_proj(*args)))


def rotates_halves(function: Callable[..., Any]) -> bool:
    """Tell whether the function is Llama's RoPE, which pairs a head's first half with its second half."""
    query, angles = _values(1, 2, 3, 8), _values(1, 3, 4).repeat(1, 1, 2)
    first, second = query.chunk(2, dim=-1)
    rotated = query * angles.cos() + torch.cat([-second, first], dim=-1) * angles.sin()
    formulas = {True: torch.stack([rotated, -rotated])}
    return bool(_matching(lambda: torch.stack(function(query, -query, angles.cos(), angles.sin())), formulas))


def fused_rope(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a modeling file's `apply_rotary_pos_emb`, which takes [rows, heads, width, dim]."""

    @functools.wraps(stock)
    def rope(*args: Any, **kwargs: Any) -> Any:
        if kwargs or [getattr(tensor, "ndim", None) for tensor in args] != [4, 4, 3, 3]:
            return stock(*args, **kwargs)
        record("rope", rope, *args)
        if active().rope == "stock":
            return stock(*args)
        if active().rope == "liger" and not torch.compiler.is_compiling():
            return _rotate_with_liger(*args)
        return _rotate(*args)

    return rope


def _rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """Apply RoPE, swapping a head's halves with a roll. Slices would have full-size gradients, even when compiled."""
    size = cos.shape[-1]
    signed_sin = torch.cat([-sin[..., : size // 2], sin[..., size // 2 :]], dim=-1)

    def rotate(heads: Tensor) -> Tensor:
        if heads.shape[-1] > size:
            rotary, rest = heads.split([size, heads.shape[-1] - size], dim=-1)
            return torch.cat([rotate(rotary), rest], dim=-1)
        swapped = heads.roll(size // 2, dims=-1)
        return torch.addcmul(heads * cos[:, None], swapped, signed_sin[:, None]).to(heads.dtype)

    return rotate(query), rotate(key)


def _rotate_with_liger(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    from liger_kernel.ops.rope import LigerStridedRopeFunction

    rows, _, width, _ = query.shape
    tokens = (tensor.transpose(1, 2).flatten(0, 1)[None] for tensor in (query, key))
    tables = (table.expand(rows, width, -1).flatten(0, 1) for table in (cos, sin))
    rotated = LigerStridedRopeFunction.apply(*tokens, *tables, cos.shape[-1], 1)
    return tuple(tensor.view(rows, width, *tensor.shape[2:]).transpose(1, 2) for tensor in rotated)
