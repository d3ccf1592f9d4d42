"""This module chooses the kernels that run a layer's attention under the active route."""

from dataclasses import replace

import torch
from torch import Tensor

from app.batching.attention_plan import AttentionPlan, Call, Segment
from app.compat.attention import FLASH_LSE_IS_PADDED
from app.model.kernels.switch import active
from app.model.mixers.attention import cudnn
from app.model.mixers.attention.kernels import CpuBlocked, CpuFlash, Flash, Kernel, Recomputed, WholeRow
from app.model.mixers.attention.segment import AttentionOptions
from app.model.mixers.attention.variants import WithSinks, call_mask, flex, tree_mask, wide_heads
from app.model.mixers.context import MixerContext

WIDEST_FLASH_HEAD = 256
# These routes take many segments in one call. Each maps to its FlashAttention version. cuDNN and the tree mask
# serve only some calls, and leave the rest to FlashAttention 2.
_FUSED = {"flash3": "FA3", "flash4": "FA4", "flash2": None, "cudnn": None, "flex": None}


def attention_dtype(value: Tensor, plan: AttentionPlan, options: AttentionOptions) -> torch.dtype:
    """Return the values' dtype, or fp32 on a CPU where `CpuBlocked` cannot run, as torch's kernel is slow in bf16."""
    is_blocked = active().attention == "cpu_blocked" and options.is_plain(max(plan.key_lengths))
    return torch.float32 if value.is_cpu and not is_blocked and active().attention not in _FUSED else value.dtype


def kernels_for(query: Tensor, context: MixerContext, options: AttentionOptions) -> list[Kernel]:
    """Return kernels whose blocks cover each query exactly once."""
    route, plan = active().attention, context.batch.plan
    if route in _FUSED:
        if (obstacle := fused_obstacle(query, plan, options)) is None:
            return _fused_kernels(route, query, context, options)
        context.observed.slow.add(
            f"No fused kernel takes {obstacle}, so attention runs one sample at a time, which is slower."
        )
    return _segment_kernels(route, query, plan, options)


def fused_obstacle(query: Tensor, plan: AttentionPlan, options: AttentionOptions) -> str | None:
    """Return what keeps every CUDA kernel from taking this layer's segments in one call, if anything does."""
    dim, spans = query.shape[-1], not all(call.causal for call in plan.calls)
    obstacles = {
        "this model's fp32 attention": query.dtype is torch.float32 and not query.is_cpu,
        "soft-capped scores with attention sinks": options.softcap is not None and options.sinks is not None,
        "attention sinks on ROCm before torch 2.13": options.sinks is not None and FLASH_LSE_IS_PADDED,
        "attention dropout": options.dropout > 0,
        "a window over bidirectional spans": options.window is not None and spans,
        "this head size": dim % 8 != 0 or (dim > WIDEST_FLASH_HEAD and not options.is_plain(max(plan.key_lengths))),
        "soft-capped scores at this head size": options.softcap is not None and dim < 16,
    }
    return next((name for name, applies in obstacles.items() if applies), None)


def _fused_kernels(route: str, query: Tensor, context: MixerContext, options: AttentionOptions) -> list[Kernel]:
    batch, dim, window = context.batch, query.shape[-1], options.window
    plan = batch.plan
    is_tree = not plan.self_contained and plan.exchange is None and all(call.causal for call in plan.calls)
    if route == "flex" and is_tree and options.sinks is None and 16 <= dim <= WIDEST_FLASH_HEAD:
        mask = context.derived(("tree mask", window), lambda: tree_mask(plan, batch.position_ids.flatten(), window))
        return [flex(WholeRow(), mask, options)]

    def kernel(number: int, call: Call) -> Kernel:
        if dim > WIDEST_FLASH_HEAD:
            return wide_heads(call, options.scale)
        if options.softcap is not None:
            return flex(call, context.derived(("mask", number, window), lambda: call_mask(call, window)), options)
        is_simple = plan.self_contained and options.is_plain(call.max_keys) and dim <= cudnn.WIDEST_HEAD
        if route == "cudnn" and is_simple and cudnn.suits_cudnn(call):
            return cudnn.Cudnn(call, options.scale)
        flash = Flash(call, options, _FUSED[route])
        return flash if options.sinks is None else WithSinks(flash, options.sinks)

    return [kernel(number, call) for number, call in enumerate(plan.calls)]


def _segment_kernels(route: str, query: Tensor, plan: AttentionPlan, options: AttentionOptions) -> list[Kernel]:
    seed = int(torch.randint(2**62, ())) if options.dropout else 0

    def kernel(number: int, segment: Segment) -> Kernel:
        if not route.startswith("cpu_") or not replace(options, sinks=None).is_plain(len(segment.keys)):
            return Recomputed(segment, options, seed + number)
        if options.sinks is not None:
            return WithSinks(CpuFlash(segment, options.scale), options.sinks)
        return (CpuBlocked if query.dtype is torch.bfloat16 else CpuFlash)(segment, options.scale)

    return [kernel(number, segment) for number, segment in enumerate(plan.segments())]
