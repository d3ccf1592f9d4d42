"""Fused routes for the attention that FlashAttention does not take as it is: sinks, soft caps and wide heads."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from app.batching.attention_plan import Call, Segment
from app.compat.attention import efficient_varlen
from app.model.mixers.attention.kernels import Gradients, Kernel
from app.model.mixers.attention.segment import AttentionOptions, heads_first, repeat_heads


@dataclass(frozen=True)
class WithSinks:
    """A sink is one more key, with a fixed score and a value of zero. So it only enlarges the softmax's denominator.

    A kernel's backward pass rebuilds the weights from the log-sum-exp. Given the one with the sink, it is exact.
    """

    kernel: Kernel
    """One whose log-sum-exp is [..., heads, tokens]."""
    sinks: Tensor

    @property
    def block(self) -> Call | Segment:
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
    """A fused function that only autograd can differentiate. The backward pass calls it once more."""

    block: Call
    attend: Callable[[Tensor, Tensor, Tensor], Tensor]

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, None]:
        return self.attend(query.detach(), key.detach(), value.detach()), None

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> Gradients:
        inputs = [tensor.detach().requires_grad_() for tensor in (query, key, value)]
        with torch.enable_grad():
            again = self.attend(*inputs)
        return Gradients(*torch.autograd.grad(again, inputs, grad))


def wide_heads(call: Call, scale: float) -> Kernel:
    """SDPA's memory-efficient kernel, which takes any head size, and many segments in one call."""

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        key, value = repeat_heads(key, query.shape[1]), repeat_heads(value, query.shape[1])
        offsets = call.cu_queries, call.cu_keys, call.max_queries, call.max_keys
        return efficient_varlen(query, key, value, offsets, scale, call.causal)

    return Differentiated(call, attend)


def soft_capped(call: Call, mask: BlockMask, options: AttentionOptions) -> Kernel:
    """FlexAttention. It is fused only when compiled, which needs a GPU."""
    flex: Any = _compiled(flex_attention) if call.cu_keys.is_cuda else flex_attention
    assert options.softcap is not None
    settings = {"score_mod": _cap(options.softcap), "block_mask": mask, "scale": options.scale, "enable_gqa": True}

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return flex(*map(heads_first, (query, key, value)), **settings)[0].transpose(0, 1)

    return Differentiated(call, attend)


def block_mask(call: Call, window: int | None) -> BlockMask:
    """Each query sees one run of the call's keys."""
    place = torch.arange(call.query_count, device=call.cu_keys.device)
    segment = torch.bucketize(place, call.cu_queries[1:].long(), right=True)
    first, end = call.cu_keys[segment].long(), call.cu_keys[segment + 1].long()
    if call.causal:
        end = end - (call.cu_queries[segment + 1] - 1 - place)
    if window is not None:
        first = torch.maximum(first, end - window)

    def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (first[query] <= key) & (key < end[query])

    create: Callable[..., BlockMask] = _compiled(create_block_mask) if place.is_cuda else create_block_mask
    return create(sees, None, None, call.query_count, call.key_count, place.device)


@functools.cache
def _cap(limit: float) -> Callable[..., Tensor]:
    def capped(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return limit * torch.tanh(score / limit)

    return capped


@functools.cache
def _compiled(function: Callable[..., object]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True)
