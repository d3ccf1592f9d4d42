"""The attention function that runs a plan, registered with transformers. No model file is patched."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from app.batching.attention_plan import AttentionPlan
from app.model.mixers.attention.kernels import Kernel, Varlen, attention_dtype, segment_kernels, varlen_obstacle
from app.model.mixers.attention.segment import AttentionOptions, attend_segment
from app.model.mixers.attention.shared_keys import AllToAll, SharedKeyAttention
from app.model.precision import autocast

PLANNED = "spanloom"


class PlanDropped(Exception):
    """The model did not hand its keyword arguments on to its attention function."""


@dataclass
class Observed:
    """What the layers asked for, for the start-up check."""

    windows: set[int | None] = field(default_factory=set)
    obstacles: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class PlanContext:
    plan: AttentionPlan
    all_to_all: AllToAll | None
    """Needed only under context parallelism."""
    observed: Observed


@torch.compiler.disable  # a plan differs from batch to batch, and would be compiled anew for each
def planned_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    spanloom: PlanContext | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes [rows, heads, width, dim] and returns [rows, width, heads, dim]."""
    if spanloom is None:
        raise PlanDropped
    rows, heads, width, dim = query.shape
    options = AttentionOptions(dim**-0.5 if scaling is None else scaling, sliding_window, softcap, s_aux, dropout)
    spanloom.observed.windows.add(sliding_window)

    dtype = attention_dtype(value, spanloom.plan, options)  # some models leave q and k in fp32 beside a bf16 v
    q, k, v = (tensor.transpose(1, 2).flatten(0, 1).to(dtype) for tensor in (query, key, value))
    varlen = False
    if not query.is_cpu:
        obstacle = varlen_obstacle(q, v, spanloom.plan, options)
        varlen = obstacle is None
        if obstacle is not None:
            spanloom.observed.obstacles.add(obstacle)
    with autocast(query.device, bf16=False):
        output = attend(q, k, v, spanloom, options, varlen)
    return output.to(value.dtype).reshape(rows, width, heads, -1), None


def attend(
    query: Tensor, key: Tensor, value: Tensor, context: PlanContext, options: AttentionOptions, varlen: bool
) -> Tensor:
    """Over [tokens, heads, dim], with the CUDA kernel or else a segment at a time."""
    plan = context.plan
    if plan.self_contained and varlen:
        [call] = plan.calls
        return Varlen(call, options).forward(query, key, value)[0]
    if plan.self_contained and not (query.is_cpu and query.dtype is torch.bfloat16):  # SDPA is slow there
        # One split, since the gradient of each separate slice would be as large as the whole row.
        segments = zip(*(tensor.split(list(plan.query_lengths)) for tensor in (query, key, value)), strict=True)
        return torch.cat([attend_segment(q, k, v, None, options) for q, k, v in segments])
    kernels: list[Kernel] = (
        [Varlen(call, options) for call in plan.calls] if varlen else segment_kernels(query, value, plan, options)
    )
    return SharedKeyAttention.apply(query, key, value, options.sinks, kernels, plan, context.all_to_all)


AttentionInterface.register(PLANNED, planned_attention)
