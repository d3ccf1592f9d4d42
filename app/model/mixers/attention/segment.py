"""This module computes one segment's attention under autograd, with any options. Tensors are [tokens, heads, dim]."""

import functools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from app.arithmetic import round_up

# Where a mask is needed, queries go in blocks of this many, so that the mask grows only with the keys.
_QUERY_BLOCK = 256


@dataclass(frozen=True)
class AttentionOptions:
    """These options say how a layer turns queries and keys into attention weights."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    dropout: float = 0.0

    def is_plain(self, keys: int) -> bool:
        """Tell whether, over this many keys, the weights are a softmax of the scaled products and nothing more."""
        windowed = self.window is not None and self.window < keys
        return self.softcap is None and self.sinks is None and not self.dropout and not windowed


def attend_segment(query: Tensor, key: Tensor, value: Tensor, ahead: int | None, options: AttentionOptions) -> Tensor:
    """Attend over a segment. `ahead` counts a bidirectional span's keys after its last query, and None is causal."""
    if query.is_cuda:  # CUDA's memory-efficient SDPA kernel does not take grouped heads
        key, value = repeat_heads(key, query.shape[1]), repeat_heads(value, query.shape[1])
    if ahead is None:
        blocks = _attend_causally(query, key, value, options)
    else:
        blocks = _attend_span(query, key, value, ahead, options)
    return blocks[0] if len(blocks) == 1 else torch.cat(blocks)


def _attend_span(query: Tensor, key: Tensor, value: Tensor, ahead: int, options: AttentionOptions) -> list[Tensor]:
    """Let every query see the keys up to the end of the span. A window limits only how far back a query sees."""
    window, plain = options.window or len(key), options.softcap is None and options.sinks is None
    if plain and window >= len(key):
        return [_sdpa(query, key, value, None, options, causal=False)]
    outputs, first = [], len(key) - ahead - len(query)
    for block in query.split(_QUERY_BLOCK):
        start = max(first - window + 1, 0)
        places = torch.arange(start, len(key), device=query.device)
        age = places[first - start :][: len(block), None] - places
        bias = torch.zeros(age.shape, dtype=query.dtype, device=query.device).masked_fill_(age >= window, -torch.inf)
        inputs = (block, key[start:], value[start:], bias, options)
        outputs.append(_sdpa(*inputs) if plain else checkpoint(_written_out, *inputs, use_reentrant=False))
        first += len(block)
    return outputs


def _attend_causally(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> list[Tensor]:
    window = options.window if options.window is not None and options.window < len(key) else None
    plain = options.softcap is None and options.sinks is None
    if plain and window is None and len(query) == len(key):
        return [_sdpa(query, key, value, None, options)]

    outputs = []
    end = len(key) - len(query)
    bias = _causal_bias(round_up(len(key), 4 * _QUERY_BLOCK), window, query.dtype, query.device)
    for block in query.split(_QUERY_BLOCK):
        start = 0 if window is None else max(end - window + 1, 0)
        end += len(block)
        inputs = (block, key[start:end], value[start:end], bias[-len(block) :, start - end :], options)
        # Written-out scores are recomputed in the backward pass; keeping them would be quadratic.
        outputs.append(_sdpa(*inputs) if plain else checkpoint(_written_out, *inputs, use_reentrant=False))
    return outputs


def heads_first(tensor: Tensor) -> Tensor:
    """Return the tensor as [1, heads, tokens, dim]. The CPU kernel assumes, unchecked, that `dim` is contiguous."""
    return (tensor if tensor.stride(-1) == 1 else tensor.contiguous()).transpose(0, 1)[None]


@functools.lru_cache(maxsize=16)
def _causal_bias(keys: int, window: int | None, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return an additive mask of [_QUERY_BLOCK, keys]. Every block's mask is a view of its bottom right corner."""
    age = torch.arange(keys - _QUERY_BLOCK, keys, device=device)[:, None] - torch.arange(keys, device=device)
    hidden = (age < 0) | (age >= (window or keys))
    return torch.zeros(hidden.shape, dtype=dtype, device=device).masked_fill_(hidden, -torch.inf)


def _sdpa(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, options: AttentionOptions, causal: bool = True
) -> Tensor:
    if bias is not None and bias.is_cuda:
        bias = bias.clone()  # CUDA kernels want the start of a mask aligned
    q, k, v = map(heads_first, (query, key, value))
    is_causal = causal and bias is None
    is_gqa = query.shape[1] != key.shape[1]
    output = F.scaled_dot_product_attention(
        q, k, v, attn_mask=bias, dropout_p=options.dropout, is_causal=is_causal, scale=options.scale, enable_gqa=is_gqa
    )
    return output[0].transpose(0, 1)


def _written_out(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, options: AttentionOptions) -> Tensor:
    """Attend with materialized scores, for soft caps and sinks, which SDPA does not take."""
    heads = query.shape[1]
    scores = torch.einsum("qhd,khd->hqk", query.float(), repeat_heads(key, heads).float()) * options.scale
    if options.softcap is not None:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    scores = scores + bias
    if options.sinks is not None:
        scores = torch.cat([scores, options.sinks.float().view(-1, 1, 1).expand(-1, len(query), 1)], dim=-1)
    weights = F.dropout(scores.softmax(dim=-1)[..., : len(key)], options.dropout)
    return torch.einsum("hqk,khd->qhd", weights.to(value.dtype), repeat_heads(value, heads))


def repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    return tensor if tensor.shape[1] == heads else tensor.repeat_interleave(heads // tensor.shape[1], dim=1)
