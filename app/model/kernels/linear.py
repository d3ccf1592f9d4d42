"""This module implements the fast routes of a linear layer, with and without a LoRA adapter.

In compiled code their products are custom operators, which the compiler leaves as they are. The in-place ones need
that: torch 2.11 gives zero gradients for a compiled `autograd.Function` that returns an in-place result.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from app.model.kernels.matmul import add_weight_gradient, product, weight_gradient
from app.model.kernels.switch import active
from app.model.precision import master_of
from app.model.weights.quantize_nf4 import Nf4Weight, nf4_weight

ADAPTER_NAME = "default"


def _opaque_when_compiled(function: Callable[..., Tensor], fake: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap a function in a custom operator. Eager code skips it, since dispatch takes longer than a small matmul."""
    operator = torch.library.custom_op(f"spanloom::{function.__name__.lstrip('_')}", function, mutates_args=())
    operator.register_fake(fake)
    return lambda *args: (operator if torch.compiler.is_compiling() else function)(*args)


def linear_forward(layer: nn.Linear, input: Tensor) -> Tensor:
    """Run the layer. The route "fused" accumulates the weight's gradient in fp32, in the matmul that computes it."""
    route, weight = active().linear, layer.weight
    # Accumulation is a side effect of computing the input's gradient, so the input must require one.
    sums = route == "fused" and torch.is_grad_enabled() and weight.requires_grad and input.requires_grad
    if not (sums or route == "onednn") or input.ndim < 2:
        return F.linear(input, weight, layer.bias)
    # The view is taken outside the function, or a model could not change the result in place.
    outputs = _Linear.apply(input.flatten(0, -2).to(weight.dtype), weight, layer.bias, sums)
    return outputs.view(*input.shape[:-1], weight.shape[0])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, sums: bool) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.sums = sums
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        wanted = ctx.needs_input_grad
        d_bias = grad.sum(dim=0) if wanted[2] else None
        if ctx.sums:
            return _summing_backward(grad, inputs, weight), None, d_bias, None
        d_inputs = _product(grad, weight.T, None) if wanted[0] else None
        d_weight = _weight_gradient(grad, inputs, weight) if wanted[1] else None
        return d_inputs, d_weight, d_bias, None


def _sum_and_propagate(grad: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
    """Add the weight's gradient to the fp32 master weight's `grad`, and return the input's gradient."""
    master = master_of(weight)
    master.grad = add_weight_gradient(master.grad, grad, inputs)
    return grad @ weight


_product = _opaque_when_compiled(product, lambda left, right, *_: left.new_empty(left.shape[0], right.shape[0]))
_weight_gradient = _opaque_when_compiled(weight_gradient, lambda grad, inputs, weight: weight.new_empty(weight.shape))
_summing_backward = _opaque_when_compiled(_sum_and_propagate, lambda grad, inputs, _: inputs.new_empty(inputs.shape))


def has_plain_adapter(module: Any) -> bool:
    """Tell whether the module is peft's plain LoRA on a linear layer, which may be in NF4. DoRA is not plain."""
    if ADAPTER_NAME not in getattr(module, "lora_A", ()) or module.lora_variant or module.lora_bias[ADAPTER_NAME]:
        return False
    base = type(module.base_layer)
    return (base.__base__ if nf4_weight(module.base_layer, "weight") else base) is nn.Linear


def adapter_forward(layer: Any, inputs: Tensor) -> Tensor:
    """Run a LoRA layer. The route "fused" adds the base matmul onto the adapter's output, to save three passes."""
    if active().adapter != "fused":
        return type(layer).forward(layer, inputs)
    base, a, b = layer.base_layer, layer.lora_A[ADAPTER_NAME].weight, layer.lora_B[ADAPTER_NAME].weight
    shapes = getattr(base, "nf4_shapes", None)
    frozen = (base.weight_codes, base.weight_scales, shapes["weight"]) if shapes else (base.weight, None, ())
    rows, dropout = inputs.flatten(0, -2).to(a.dtype), layer.lora_dropout[ADAPTER_NAME]
    dropped = dropout(rows) if isinstance(dropout, nn.Dropout) and layer.training else None
    outputs = _AdaptedLinear.apply(rows, dropped, a, b * layer.scaling[ADAPTER_NAME], base.bias, *frozen)
    return outputs.view(*inputs.shape[:-1], b.shape[0])


class _AdaptedLinear(torch.autograd.Function):
    """The output is `rows @ W.T + dropped @ A.T @ B.T`. Without dropout, `dropped` is None and `rows` is used."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        dropped: Tensor | None,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        weight: Tensor,
        scales: Tensor | None,
        shape: Sequence[int],
    ) -> Tensor:
        adapters_input = rows if dropped is None else dropped
        low = adapters_input @ a.T
        ctx.save_for_backward(adapters_input, low, a, b, weight, scales)
        ctx.shape, ctx.drops = shape, dropped is not None
        return _sum_of_products(rows, weight, scales, shape, False, low, b, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        adapters_input, low, a, b, weight, scales = ctx.saved_tensors
        d_low, d_rows, d_dropped = grad @ b, None, None
        if ctx.needs_input_grad[0]:
            d_rows = _sum_of_products(grad, weight, scales, ctx.shape, True, None if ctx.drops else d_low, a.T, None)
            d_dropped = d_low @ a if ctx.drops else None
        d_bias = grad.sum(dim=0) if ctx.needs_input_grad[4] else None
        return d_rows, d_dropped, d_low.T @ adapters_input, grad.T @ low, d_bias, None, None, None


def _add_products(
    rows: Tensor,
    weight: Tensor,
    scales: Tensor | None,
    shape: Sequence[int],
    backward: bool,
    low: Tensor | None,
    factor: Tensor,
    bias: Tensor | None,
) -> Tensor:
    """Return the rows times the frozen weight, plus `F.linear(low, factor, bias)`. A weight with `scales` is NF4."""
    if scales is not None:
        weight = Nf4Weight(weight, scales, shape).dequantized()
    weight = weight if backward else weight.T
    return rows @ weight if low is None else F.linear(low, factor, bias).addmm_(rows, weight)


_sum_of_products = _opaque_when_compiled(
    _add_products, lambda rows, *rest: rows.new_empty(rows.shape[0], rest[-2].shape[0])
)
