"""The attention function that runs a plan, registered with transformers. No model file is patched."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from transformers import AttentionInterface

from app.batching.microbatch import AttentionPlan, Exchange
from app.model.kernels import Scoring, attend_segments, attend_varlen, varlen_obstacle

PLANNED = "spanloom"

# Attention's own results are kept, so that the backward pass repeats only the gathering of K and V.
_KEPT = [
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default,
    torch.ops.aten._scaled_dot_product_efficient_attention.default,
    torch.ops.torch_attn._varlen_attn.default,
]
_KEPT_KEYS = 2


class PlanDropped(Exception):
    """The model did not hand its keyword arguments on to its attention function."""


@dataclass
class Observed:
    """What the layers asked for, for the check at start."""

    windows: set[int | None] = field(default_factory=set)
    obstacles: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class PlanContext:
    plan: AttentionPlan
    cp_group: dist.ProcessGroup | None
    layers_recompute: bool
    """Whether activation checkpointing already discards what a layer computes."""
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
    device = query.device.type
    # Under autocast, q and k leave RoPE in fp32 while v is already bf16.
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    q, k, v = (tensor.transpose(1, 2).flatten(0, 1).to(dtype) for tensor in (query, key, value))
    scoring = Scoring(dim**-0.5 if scaling is None else scaling, sliding_window, softcap, s_aux, dropout)
    spanloom.observed.windows.add(sliding_window)

    # Gathered keys are rebuilt in the backward pass, unless they are hardly more than the rank's own.
    few_keys = spanloom.plan.exchange is None and sum(spanloom.plan.key_lengths) <= _KEPT_KEYS * len(q)
    if few_keys or spanloom.layers_recompute or not torch.is_grad_enabled():
        output = _attend(q, k, v, spanloom, scoring)
    else:
        keep = functools.partial(create_selective_checkpoint_contexts, _KEPT)
        output = checkpoint(_attend, q, k, v, spanloom, scoring, use_reentrant=False, context_fn=keep)
    return output.reshape(rows, width, heads, -1), None


def _attend(query: Tensor, key: Tensor, value: Tensor, context: PlanContext, scoring: Scoring) -> Tensor:
    plan = context.plan
    if plan.key_index is not None:
        both = torch.cat([key, value], dim=-1)
        if plan.exchange is not None:
            sent = both.index_select(0, plan.exchange.send_index)
            both = torch.cat([both, _AllToAll.apply(sent, plan.exchange, context.cp_group)])
        key, value = both.index_select(0, plan.key_index).split([key.shape[-1], value.shape[-1]], dim=-1)
    if query.is_cuda:
        obstacle = varlen_obstacle(query, value, plan, scoring)
        if obstacle is None:
            return attend_varlen(query, key, value, plan, scoring)
        context.observed.obstacles.add(obstacle)
    return attend_segments(query, key, value, plan, scoring)


class _AllToAll(torch.autograd.Function):
    """Keys and values go to the ranks that need them, and their gradients come back the same way.

    `all_to_all_single` takes unequal shares, and is the same call on gloo and NCCL in every supported torch.
    """

    @staticmethod
    def forward(ctx: Any, sent: Tensor, exchange: Exchange, group: dist.ProcessGroup) -> Tensor:
        ctx.exchange, ctx.group = exchange, group
        return _all_to_all(sent, exchange.send_counts, exchange.receive_counts, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _all_to_all(grad, ctx.exchange.receive_counts, ctx.exchange.send_counts, ctx.group), None, None


def _all_to_all(sent: Tensor, sends: Sequence[int], receives: Sequence[int], group: dist.ProcessGroup) -> Tensor:
    received = sent.new_empty(sum(receives), *sent.shape[1:])
    dist.all_to_all_single(received, sent.contiguous(), list(receives), list(sends), group=group)
    return received


AttentionInterface.register(PLANNED, planned_attention)
