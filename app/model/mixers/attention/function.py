"""This module registers an attention function with transformers that runs a plan, so no model file is patched.

The work is in two custom operators. A plan differs from batch to batch, so it stays outside a compiled layer's graph.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from app.model.kernels.opaque import blank_handle, from_handle, make_handle
from app.model.kernels.switch import record
from app.model.mixers.attention.routes import attention_dtype, kernels_for
from app.model.mixers.attention.segment import AttentionOptions
from app.model.mixers.attention.shared_keys import PlannedKernels
from app.model.mixers.context import current
from app.model.precision import autocast
from app.model.traits import query_scale

PLANNED = "spanloom"
# Models pass these tensors to every attention function, though only some kernels use them.
_HARMLESS = ("position_ids", "cache_position", "input_ids")


def planned_attention(
    module: nn.Module | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Attend by the current micro-batch's plan, from [rows, heads, width, dim] to [rows, width, heads, dim]."""
    context = current()
    assert context is not None, "outside Spanloom's forward pass, a model has its own attention"
    rows, heads, width, _ = query.shape
    if not torch.compiler.is_compiling():
        others["attention_mask"] = attention_mask
        tensors = {name for name in others if isinstance(others[name], Tensor)}
        context.observed.unknown |= tensors.difference(_HARMLESS)
        context.observed.windows.add(sliding_window)
        scoring = {"scaling": scaling, "sliding_window": sliding_window, "softcap": softcap, "s_aux": s_aux}
        record("attention", planned_attention, query, key, value, **scoring)
    if module is not None and (scale := query_scale(module)) is not None:  # the model scaled by the index in the row
        factor = scale(context.batch.position_ids) / scale(torch.arange(width, device=query.device))
        query = (query * factor[:, None, :, None]).to(query.dtype)
    q, k, v = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value))
    output, _ = _attention(q, k, v, s_aux, scaling, sliding_window, softcap, dropout)
    return output.view(rows, width, heads, -1), None


@torch.library.custom_op("spanloom::attention", mutates_args=())
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    dropout: float,
) -> tuple[Tensor, Tensor]:
    """Return the output, and a handle to what the backward pass needs. Tensors are [tokens, heads, dim]."""
    context = current()
    assert context is not None
    if window is None and (plan := context.batch.full_attention_plan) is not None:
        context = replace(context, batch=replace(context.batch, plan=plan))
    options = AttentionOptions(query.shape[-1] ** -0.5 if scale is None else scale, window, softcap, sinks, dropout)
    dtype = attention_dtype(value, context.batch.plan, options)  # some models leave q and k in fp32 beside a bf16 v
    q, k, v = _alike(dtype, query, key, value)
    kernels = PlannedKernels(kernels_for(q, context, options), context.batch.plan, context.all_to_all)
    if context.recomputing and context.kept_attention:
        output, lses = context.kept_attention.pop(0)
    else:
        with autocast(query.device, bf16=False):
            output, lses = kernels.forward(q, k, v)
        output = _as(value, output)
        if context.kept_attention is not None and not context.recomputing:
            context.kept_attention.append((output.detach(), lses))
    return output, make_handle(query, (kernels, lses, dtype))


@torch.library.custom_op("spanloom::attention_backward", mutates_args=())
def _attention_backward(
    grad: Tensor, output: Tensor, handle: Tensor, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
) -> list[Tensor]:
    kernels, lses, dtype = from_handle(handle)
    with autocast(query.device, bf16=False):
        found = kernels.backward(*_alike(dtype, grad.contiguous(), query, key, value, output), lses)
    inputs = query, key, value, sinks
    return [_as(tensor, gradient) for tensor, gradient in zip(inputs, found, strict=True) if tensor is not None]


def _alike(dtype: torch.dtype, *tensors: Tensor) -> list[Tensor]:
    """Cast and pad the tensors to one dtype and head size, as kernels need. Latent attention has narrower values."""
    size = max(tensor.shape[-1] for tensor in tensors)
    return [(F.pad(t, (0, size - t.shape[-1])) if t.shape[-1] < size else t).to(dtype) for t in tensors]


def _as(like: Tensor, result: Tensor) -> Tensor:
    """Undo `_alike`, by giving the result the dtype and head size of `like`."""
    return result[..., : like.shape[-1]].to(like.dtype).contiguous()


@_attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return value.new_empty(query.shape[0], query.shape[1], value.shape[2]), blank_handle(query)


@_attention_backward.register_fake
def _(grad: Tensor, output: Tensor, handle: Tensor, *inputs: Tensor | None) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in inputs if tensor is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:4])


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    gradients = _attention_backward(grad, *ctx.saved_tensors)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


_attention.register_autograd(_backward, setup_context=_save)
AttentionInterface.register(PLANNED, planned_attention)
