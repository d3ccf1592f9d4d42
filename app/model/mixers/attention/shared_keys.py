"""Attention whose segments see keys beyond their own: those of a shared prefix, or of another CP rank.

The keys are gathered for one block of segments at a time, and again in the backward pass, so no copy outlives its
kernel call. Tensors are [tokens, heads, dim].
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from app.batching.attention_plan import AttentionPlan, Exchange
from app.model.mixers.attention.kernels import Kernel
from app.model.mixers.context import AllToAll


class SharedKeyAttention(torch.autograd.Function):
    """`kernels` tile the queries. `sinks` is an argument only so that autograd hands it its gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        kernels: Sequence[Kernel],
        plan: AttentionPlan,
        all_to_all: AllToAll,
    ) -> Tensor:
        keys, values = _with_received(key, value, plan.exchange, all_to_all)
        results = (k.forward(query[k.block.queries], *_gathered(keys, values, plan.keys_of(k.block))) for k in kernels)
        outputs, lses = zip(*results, strict=True)
        output = _joined(outputs, kernels, len(query))
        ctx.save_for_backward(query, key, value, output, *lses)
        ctx.kernels, ctx.plan, ctx.all_to_all = kernels, plan, all_to_all
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, *lses = ctx.saved_tensors
        keys, values = _with_received(key, value, ctx.plan.exchange, ctx.all_to_all)
        # A shared key has a gradient from each sample. Summed in bf16, a thousand of them would be off by a third.
        d_keys, d_values = (torch.zeros_like(tensor, dtype=torch.float32) for tensor in (keys, values))
        d_queries, d_sinks = [], []
        for kernel, lse in zip(ctx.kernels, lses, strict=True):
            rows, index = kernel.block.queries, ctx.plan.keys_of(kernel.block)
            found = kernel.backward(grad[rows], query[rows], *_gathered(keys, values, index), output[rows], lse)
            d_queries.append(found.query)
            d_keys.index_add_(0, index, found.key.float())
            d_values.index_add_(0, index, found.value.float())
            if found.sinks is not None:
                d_sinks.append(found.sinks.float())
            del found  # before the next block's keys are gathered
        if ctx.plan.exchange is not None:
            d_keys, d_values = _with_returned(d_keys, d_values, key.dtype, ctx.plan.exchange, ctx.all_to_all)
        d_query = _joined(d_queries, ctx.kernels, len(query))
        d_sink = torch.stack(d_sinks).sum(dim=0) if d_sinks else None
        return d_query, d_keys.to(key.dtype), d_values.to(value.dtype), d_sink, None, None, None


def _gathered(keys: Tensor, values: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    return keys.index_select(0, index), values.index_select(0, index)


def _joined(parts: Sequence[Tensor], kernels: Sequence[Kernel], tokens: int) -> Tensor:
    """Each block's rows, in the order of the queries."""
    if len(parts) == 1:
        return parts[0].contiguous()
    whole = parts[0].new_empty(tokens, *parts[0].shape[1:])
    for part, kernel in zip(parts, kernels, strict=True):
        whole[kernel.block.queries] = part
    return whole


def _with_received(key: Tensor, value: Tensor, exchange: Exchange | None, all_to_all: AllToAll) -> Sequence[Tensor]:
    """The rank's own keys and values, followed by those of the other ranks that it needs."""
    if exchange is None:
        return key, value
    sent = torch.cat([tensor.index_select(0, exchange.send_index) for tensor in (key, value)], dim=-1)
    received = all_to_all(sent, exchange.send_counts, exchange.receive_counts)
    keys, values = received.split([key.shape[-1], value.shape[-1]], dim=-1)
    return torch.cat([key, keys]), torch.cat([value, values])


def _with_returned(
    d_keys: Tensor, d_values: Tensor, dtype: torch.dtype, exchange: Exchange, all_to_all: AllToAll
) -> tuple[Tensor, Tensor]:
    """The gradients of the rank's own keys and values, with those from the ranks that they were sent to."""
    own = len(d_keys) - sum(exchange.receive_counts)
    sent = torch.cat([d_keys[own:], d_values[own:]], dim=-1).to(dtype)
    returned = all_to_all(sent, exchange.receive_counts, exchange.send_counts).float()
    keys, values = returned.split([d_keys.shape[-1], d_values.shape[-1]], dim=-1)
    index = exchange.send_index
    return d_keys[:own].index_add_(0, index, keys), d_values[:own].index_add_(0, index, values)
