"""These kernels cover what FlashAttention lacks: attention sinks, soft caps, wide heads and a prefix tree's mask."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from app.batching.attention_plan import AttentionPlan, Call
from app.batching.microbatch import moved
from app.compat.attention import efficient_varlen
from app.compat.operators import with_autograd
from app.model.mixers.attention.kernels import Block, Gradients, Kernel, WholeRow
from app.model.mixers.attention.segment import AttentionOptions, heads_first, repeat_heads

# FlexAttention's backward pass needs this many bytes of shared memory for heads of 256, unless its blocks are smaller.
# Consumer cards, the L4 and the L40S have 101,376.
_WIDE_FLEX_BYTES = 114_688
_SMALL_BACKWARD_BLOCKS = dict.fromkeys(("BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2"), 32)


@dataclass(frozen=True)
class WithSinks:
    """A sink is one more key, with a fixed score and a value of zero. So it only enlarges the softmax's denominator.

    A kernel's backward pass rebuilds the weights from the log-sum-exp. If that includes the sink, it is exact.
    """

    kernel: Kernel
    """The wrapped kernel must return a log-sum-exp of [..., heads, tokens]."""
    sinks: Tensor

    @property
    def block(self) -> Block:
        return self.kernel.block

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        output, without = self.kernel.forward(query, key, value)
        assert without is not None
        lse = torch.logaddexp(without, self.sinks.float()[:, None])
        return (output * _by_token((without - lse).exp())[..., None]).to(output.dtype), lse

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> Gradients:
        weights = (self.sinks.float() - _by_token(lse)).exp()
        d_sinks = -(weights * (grad.float() * output).sum(dim=-1)).sum(dim=0)
        return self.kernel.backward(grad, query, key, value, output, lse)._replace(sinks=d_sinks)


def _by_token(values: Tensor) -> Tensor:
    return values.flatten(end_dim=-2).T


@dataclass(frozen=True)
class Differentiated:
    """This kernel wraps a fused function that only autograd can differentiate, so the backward pass reruns it."""

    block: Block
    attend: Callable[[Tensor, Tensor, Tensor], Tensor]

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, None]:
        with with_autograd():  # so that a compiler sees the same state in both passes
            return self.attend(query.detach(), key.detach(), value.detach()), None

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> Gradients:
        inputs = [tensor.detach().requires_grad_() for tensor in (query, key, value)]
        with with_autograd():
            return Gradients(*torch.autograd.grad(self.attend(*inputs), inputs, grad))


def wide_heads(call: Call, scale: float) -> Kernel:
    """Return SDPA's memory-efficient kernel, which takes any head size, and many segments in one call."""

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        key, value = repeat_heads(key, query.shape[1]), repeat_heads(value, query.shape[1])
        offsets = call.cu_queries, call.cu_keys, call.max_queries, call.max_keys
        return efficient_varlen(query, key, value, offsets, scale, call.causal)

    return Differentiated(call, attend)


def flex(block: Call | WholeRow, mask: BlockMask, options: AttentionOptions) -> Kernel:
    """Return FlexAttention, which takes a soft cap and any mask. It is fused only when compiled, which needs a GPU."""
    cap = None if options.softcap is None else _cap(options.softcap)
    settings = {"score_mod": cap, "block_mask": mask, "scale": options.scale, "enable_gqa": True}

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        function: Any = _compiled(flex_attention) if query.is_cuda else flex_attention
        tensors = map(heads_first, (query, key, value))
        return function(*tensors, **settings, kernel_options=_flex_blocks(query))[0].transpose(0, 1)

    return Differentiated(block, attend)


def _flex_blocks(query: Tensor) -> dict[str, int] | None:
    if not query.is_cuda or query.shape[-1] <= 128:
        return None
    shared_memory = getattr(torch.cuda.get_device_properties(query.device), "shared_memory_per_block_optin", 0)
    return _SMALL_BACKWARD_BLOCKS if shared_memory < _WIDE_FLEX_BYTES else None


def tree_mask(plan: AttentionPlan, positions: Tensor, window: int | None) -> BlockMask:
    """Return the mask of a causal plan whose keys are all on this rank, over the tokens in their stored order.

    That order is depth-first, so the queries that see a key are one run: from the key to the end of its subtree.
    """
    segment_ends = np.repeat(np.cumsum(plan.query_lengths), plan.key_lengths)
    ends = moved(torch.from_numpy(segment_ends), positions.device)
    subtree_end = torch.zeros_like(positions).scatter_reduce_(0, plan.key_index, ends, "amax")

    def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        visible = (key <= query) & (query < subtree_end[key])
        return visible if window is None else visible & (positions[query] - positions[key] < window)

    return _block_mask(sees, len(positions), len(positions), positions.device)


def call_mask(call: Call, window: int | None) -> BlockMask:
    """Return the mask of a call, in which each query sees one contiguous run of the call's keys."""
    place = torch.arange(call.query_count, device=call.cu_keys.device)
    segment = torch.bucketize(place, call.cu_queries[1:].long(), right=True)
    first, end = call.cu_keys[segment].long(), call.cu_keys[segment + 1].long()
    if call.causal:
        end = end - (call.cu_queries[segment + 1] - 1 - place)
    if window is not None:
        first = torch.maximum(first, end - window)

    def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (first[query] <= key) & (key < end[query])

    return _block_mask(sees, call.query_count, call.key_count, place.device)


def _block_mask(sees: Callable[..., Tensor], queries: int, keys: int, device: torch.device) -> BlockMask:
    create: Callable[..., BlockMask] = _compiled(create_block_mask) if device.type == "cuda" else create_block_mask
    return create(sees, None, None, queries, keys, device)


@functools.cache
def _cap(limit: float) -> Callable[..., Tensor]:
    def capped(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return limit * torch.tanh(score / limit)

    return capped


@functools.cache
def _compiled(function: Callable[..., object]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True)
