"""The attention function that runs a plan, registered with transformers. No model file is patched."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from app.model.mixers.attention.kernels import Varlen
from app.model.mixers.attention.routes import attention_dtype, segment_kernels, varlen_kernels, varlen_obstacle
from app.model.mixers.attention.segment import AttentionOptions, attend_segment
from app.model.mixers.attention.shared_keys import SharedKeyAttention
from app.model.mixers.context import MixerContext, current
from app.model.precision import autocast
from app.model.traits import query_scale

PLANNED = "spanloom"
# Tensors that models hand to every attention function, and that only some kernels want.
_HARMLESS = ("position_ids", "cache_position", "input_ids")


@torch.compiler.disable  # a plan differs from batch to batch, and would be compiled anew for each
def planned_attention(
    module: nn.Module,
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
    """Takes [rows, heads, width, dim] and returns [rows, width, heads, dim]."""
    context = current()
    assert context is not None, "outside Spanloom's forward pass, a model has its own attention"
    plan, observed, (rows, heads, width, dim) = context.batch.plan, context.observed, query.shape
    options = AttentionOptions(dim**-0.5 if scaling is None else scaling, sliding_window, softcap, s_aux, dropout)
    observed.windows.add(sliding_window)
    others["attention_mask"] = attention_mask
    observed.unknown |= {name for name in others if isinstance(others[name], Tensor) and name not in _HARMLESS}
    if (scale := query_scale(module)) is not None:  # the model has applied it by the index in the row
        factor = scale(context.batch.position_ids) / scale(torch.arange(width, device=query.device))
        query = (query * factor[:, None, :, None]).to(query.dtype)

    dtype = attention_dtype(value, plan, options)  # some models leave q and k in fp32 beside a bf16 v
    # Fused kernels want one head size, and latent attention's values are narrower than its keys.
    size = max(dim, value.shape[-1])
    q, k, v = (_widened(tensor.transpose(1, 2).flatten(0, 1).to(dtype), size) for tensor in (query, key, value))
    obstacle = "the CPU" if query.is_cpu else varlen_obstacle(q, plan, options)
    if obstacle is not None and not query.is_cpu:
        observed.slow.add(f"No fused kernel takes {obstacle}, so attention runs one sample at a time, which is slower.")
    with autocast(query.device, bf16=False):
        output = attend(q, k, v, context, options, varlen=obstacle is None)
    if size > value.shape[-1]:
        output = output[..., : value.shape[-1]]
    return output.to(value.dtype).reshape(rows, width, heads, -1), None


def attend(
    query: Tensor, key: Tensor, value: Tensor, context: MixerContext, options: AttentionOptions, varlen: bool
) -> Tensor:
    """Over [tokens, heads, dim], with a CUDA kernel or else a segment at a time."""
    plan = context.batch.plan
    if plan.self_contained and not varlen and not (query.is_cpu and query.dtype is torch.bfloat16):  # slow in SDPA
        # One split, since the gradient of each separate slice would be as large as the whole row.
        segments = zip(*(tensor.split(list(plan.query_lengths)) for tensor in (query, key, value)), strict=True)
        return torch.cat([attend_segment(q, k, v, None, options) for q, k, v in segments])
    kernels = varlen_kernels(query, context, options) if varlen else segment_kernels(query, plan, options)
    if plan.self_contained and isinstance(kernels[0], Varlen):
        return kernels[0].forward(query, key, value)[0]
    return SharedKeyAttention.apply(query, key, value, options.sinks, kernels, plan, context.all_to_all)


def _widened(tensor: Tensor, size: int) -> Tensor:
    return F.pad(tensor, (0, size - tensor.shape[-1])) if tensor.shape[-1] < size else tensor


AttentionInterface.register(PLANNED, planned_attention)
