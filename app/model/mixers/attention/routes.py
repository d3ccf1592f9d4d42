"""Which kernels run a layer's attention."""

from dataclasses import replace

import torch
from torch import Tensor

from app.batching.attention_plan import AttentionPlan, Call, Segment
from app.model.matmul import has_native_bf16
from app.model.mixers.attention.kernels import CpuBlocked, CpuFlash, Kernel, Recomputed, Varlen
from app.model.mixers.attention.segment import AttentionOptions
from app.model.mixers.attention.variants import WithSinks, block_mask, soft_capped, wide_heads
from app.model.mixers.context import MixerContext

WIDEST_FLASH_HEAD = 256


def varlen_obstacle(query: Tensor, plan: AttentionPlan, options: AttentionOptions) -> str | None:
    """What keeps every CUDA kernel from taking many segments in one call, if anything does."""
    dim, spans = query.shape[-1], not all(call.causal for call in plan.calls)
    obstacles = {
        "fp32": query.dtype is torch.float32,
        "soft-capped scores with attention sinks": options.softcap is not None and options.sinks is not None,
        "attention dropout": options.dropout > 0,
        "a window over bidirectional spans": options.window is not None and spans,
        "this head size": dim % 8 != 0 or (dim > WIDEST_FLASH_HEAD and not options.is_plain(max(plan.key_lengths))),
        "soft-capped scores at this head size": options.softcap is not None and dim < 16,
        "GPUs before Ampere": query.is_cuda and torch.cuda.get_device_capability(query.device) < (8, 0),
    }
    return next((name for name, applies in obstacles.items() if applies), None)


def attention_dtype(value: Tensor, plan: AttentionPlan, options: AttentionOptions) -> torch.dtype:
    """That of the values. On the CPU it is fp32 unless `CpuBlocked` can run, since torch's kernel is slow in bf16."""
    if value.is_cpu and not (has_native_bf16() and options.is_plain(max(plan.key_lengths))):
        return torch.float32
    return value.dtype


def varlen_kernels(query: Tensor, context: MixerContext, options: AttentionOptions) -> list[Kernel]:
    """One for each of the plan's calls."""

    def kernel(number: int, call: Call) -> Kernel:
        if query.shape[-1] > WIDEST_FLASH_HEAD:
            return wide_heads(call, options.scale)
        if options.softcap is not None:
            key = ("mask", number, options.window)
            mask = context.derived(key, lambda: block_mask(call, options.window))
            return soft_capped(call, mask, options)
        return Varlen(call, options) if options.sinks is None else WithSinks(Varlen(call, options), options.sinks)

    return [kernel(number, call) for number, call in enumerate(context.batch.plan.calls)]


def segment_kernels(query: Tensor, plan: AttentionPlan, options: AttentionOptions) -> list[Kernel]:
    """One for each segment."""
    seed = int(torch.randint(2**62, ())) if options.dropout else 0

    def kernel(number: int, segment: Segment) -> Kernel:
        if not query.is_cpu or not replace(options, sinks=None).is_plain(len(segment.keys)):
            return Recomputed(segment, options, seed + number)
        if options.sinks is not None:
            return WithSinks(CpuFlash(segment, options.scale), options.sinks)
        return (CpuBlocked if query.dtype is torch.bfloat16 else CpuFlash)(segment, options.scale)

    return [kernel(number, segment) for number, segment in enumerate(plan.segments())]
