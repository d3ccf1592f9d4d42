"""Attention over a plan's segments. Tensors are [tokens, heads, dim]; KV heads are not repeated."""

import functools
import inspect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint

from app.batching.collators import round_up
from app.batching.microbatch import AttentionPlan, Call

# Where a mask is needed, queries go in blocks of this many, so that it grows only with the keys.
_QUERY_BLOCK = 256
# torch 2.13 wants to be told about grouped KV heads. 2.11 has no such argument, and takes them as they are.
_GQA = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


@dataclass(frozen=True)
class Scoring:
    """How a layer turns queries and keys into weights."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    dropout: float = 0.0


def varlen_obstacle(query: Tensor, value: Tensor, plan: AttentionPlan, scoring: Scoring) -> str | None:
    """What keeps the CUDA kernel from running this layer, if anything does."""
    dim = query.shape[-1]
    obstacles = {
        "fp32": query.dtype is torch.float32,
        "soft-capped scores": scoring.softcap is not None,
        "attention sinks": scoring.sinks is not None,
        "attention dropout": scoring.dropout > 0,
        "a window over bidirectional spans": scoring.window is not None and plan.bidirectional is not None,
        "this head size": dim % 8 != 0 or dim > 256 or dim != value.shape[-1],
        "GPUs before Ampere": query.is_cuda and torch.cuda.get_device_capability(query.device) < (8, 0),
    }
    return next((name for name, applies in obstacles.items() if applies), None)


def attend_varlen(query: Tensor, key: Tensor, value: Tensor, plan: AttentionPlan, scoring: Scoring) -> Tensor:
    """All causal segments in one kernel, which aligns the diagonal to the bottom right, and all spans in another."""

    def attend(q: Tensor, k: Tensor, v: Tensor, segments: AttentionPlan | Call, causal: bool) -> Tensor:
        chosen = [(ahead is None) == causal for ahead in plan.ahead]
        output = varlen_attn(
            q,
            k,
            v,
            segments.cu_queries,
            segments.cu_keys,
            max(itertools.compress(plan.query_lengths, chosen)),
            max(itertools.compress(plan.key_lengths, chosen)),
            scale=scoring.scale,
            window_size=(-1 if scoring.window is None else scoring.window - 1, 0 if causal else -1),
            **_GQA,  # type: ignore[arg-type]
        )
        assert isinstance(output, Tensor)
        return output

    if plan.bidirectional is None:
        return attend(query, key, value, plan, causal=True)
    output = torch.zeros_like(query)
    for call in filter(None, (plan.causal, plan.bidirectional)):
        q, k, v = query.index_select(0, call.queries), key.index_select(0, call.keys), value.index_select(0, call.keys)
        output = output.index_copy(0, call.queries, attend(q, k, v, call, causal=call is plan.causal))
    return output


def attend_segments(query: Tensor, key: Tensor, value: Tensor, plan: AttentionPlan, scoring: Scoring) -> Tensor:
    """One segment at a time, on any device."""
    if query.is_cuda:  # CUDA's memory-efficient SDPA kernel does not take grouped heads
        key, value = _repeat_heads(key, query.shape[1]), _repeat_heads(value, query.shape[1])
    # One split, since the gradient of each separate slice would be as large as the whole row.
    segments = zip(
        query.split(list(plan.query_lengths)),
        key.split(list(plan.key_lengths)),
        value.split(list(plan.key_lengths)),
        plan.ahead,
        strict=True,
    )
    blocks: list[Tensor] = []
    for q, k, v, ahead in segments:
        blocks += _attend_segment(q, k, v, scoring) if ahead is None else _attend_span(q, k, v, ahead, scoring)
    return torch.cat(blocks)


def _attend_span(query: Tensor, key: Tensor, value: Tensor, ahead: int, scoring: Scoring) -> list[Tensor]:
    """Every query sees the keys to the end of the span. A window limits only how far back it sees."""
    window, plain = scoring.window or len(key), scoring.softcap is None and scoring.sinks is None
    if plain and window >= len(key):
        return [_sdpa(query, key, value, None, scoring, causal=False)]
    outputs, first = [], len(key) - ahead - len(query)
    for block in query.split(_QUERY_BLOCK):
        start = max(first - window + 1, 0)
        places = torch.arange(start, len(key), device=query.device)
        age = places[first - start :][: len(block), None] - places
        bias = torch.zeros(age.shape, dtype=query.dtype, device=query.device).masked_fill_(age >= window, -torch.inf)
        inputs = (block, key[start:], value[start:], bias, scoring)
        outputs.append(_sdpa(*inputs) if plain else checkpoint(_written_out, *inputs, use_reentrant=False))
        first += len(block)
    return outputs


def _attend_segment(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> list[Tensor]:
    window = scoring.window if scoring.window is not None and scoring.window < len(key) else None
    plain = scoring.softcap is None and scoring.sinks is None
    if plain and window is None and len(query) == len(key):
        return [_sdpa(query, key, value, None, scoring)]

    if plain and window is None and query.is_cpu and not scoring.dropout and query.shape[-1] == value.shape[-1]:
        return [_AfterPrefix.apply(*map(_heads_first, (query, key, value)), scoring.scale)[0].transpose(0, 1)]

    outputs = []
    end = len(key) - len(query)
    bias = _causal_bias(round_up(len(key), 4 * _QUERY_BLOCK), window, query.dtype, query.device)
    for block in query.split(_QUERY_BLOCK):
        start = 0 if window is None else max(end - window + 1, 0)
        end += len(block)
        inputs = (block, key[start:end], value[start:end], bias[-len(block) :, start - end :], scoring)
        # Written-out scores are recomputed in the backward pass; keeping them would be quadratic.
        outputs.append(_sdpa(*inputs) if plain else checkpoint(_written_out, *inputs, use_reentrant=False))
    return outputs


class _AfterPrefix(torch.autograd.Function):
    """On the CPU, without a mask: all of the earlier keys, then causal attention to the queries' own.

    The two softmaxes are merged by their log-sum-exps. Tensors are [1, heads, tokens, dim].
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        (early, early_lse), (own, own_lse) = (
            attend(query, k, v, is_causal=causal, scale=scale) for k, v, causal in _two_parts(query, key, value)
        )
        lse = torch.logaddexp(early_lse, own_lse)
        output = torch.lerp(early.float(), own.float(), (own_lse - lse).exp()[..., None]).to(query.dtype)
        ctx.save_for_backward(query, key, value, output, lse)
        ctx.scale = scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        query, key, value, output, lse = ctx.saved_tensors
        differentiate = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        early, own = (
            differentiate(grad, query, k, v, output, lse, 0.0, causal, scale=ctx.scale)
            for k, v, causal in _two_parts(query, key, value)
        )
        return early[0] + own[0], torch.cat([early[1], own[1]], dim=2), torch.cat([early[2], own[2]], dim=2), None


def _two_parts(query: Tensor, key: Tensor, value: Tensor) -> Iterator[tuple[Tensor, Tensor, bool]]:
    sizes = [key.shape[2] - query.shape[2], query.shape[2]]
    return zip(key.split(sizes, dim=2), value.split(sizes, dim=2), (False, True), strict=True)


def _heads_first(tensor: Tensor) -> Tensor:
    """The CPU kernel reads a head's values as if they were adjacent, without checking."""
    return (tensor if tensor.stride(-1) == 1 else tensor.contiguous()).transpose(0, 1)[None]


@functools.lru_cache(maxsize=16)
def _causal_bias(keys: int, window: int | None, dtype: torch.dtype, device: torch.device) -> Tensor:
    """[_QUERY_BLOCK, keys]. Every block's mask is a view of its bottom right corner."""
    age = torch.arange(keys - _QUERY_BLOCK, keys, device=device)[:, None] - torch.arange(keys, device=device)
    hidden = (age < 0) | (age >= (window or keys))
    return torch.zeros(hidden.shape, dtype=dtype, device=device).masked_fill_(hidden, -torch.inf)


def _sdpa(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scoring: Scoring, causal: bool = True
) -> Tensor:
    if bias is not None and bias.is_cuda:
        bias = bias.clone()  # CUDA kernels want the start of a mask aligned
    q, k, v = map(_heads_first, (query, key, value))
    output = F.scaled_dot_product_attention(
        q,
        k,
        v,
        attn_mask=bias,
        dropout_p=scoring.dropout,
        is_causal=causal and bias is None,
        scale=scoring.scale,
        enable_gqa=query.shape[1] != key.shape[1],
    )
    return output[0].transpose(0, 1)


def _written_out(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scoring: Scoring) -> Tensor:
    """For soft caps and sinks, which no fused kernel takes."""
    heads = query.shape[1]
    scores = torch.einsum("qhd,khd->hqk", query, _repeat_heads(key, heads)).float() * scoring.scale
    if scoring.softcap is not None:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    scores = scores + bias
    if scoring.sinks is not None:
        scores = torch.cat([scores, scoring.sinks.float().view(-1, 1, 1).expand(-1, len(query), 1)], dim=-1)
    weights = F.dropout(scores.softmax(dim=-1)[..., : len(key)], scoring.dropout)
    return torch.einsum("hqk,khd->qhd", weights.to(value.dtype), _repeat_heads(value, heads))


def _repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    return tensor if tensor.shape[1] == heads else tensor.repeat_interleave(heads // tensor.shape[1], dim=1)
