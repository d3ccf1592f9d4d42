"""This module runs attention on a CPU with bf16 instructions, where torch's fused kernel takes about twice as long.

The scores are materialized for one block of queries at a time, in fp32 as in FlashAttention, and are recomputed in
the backward pass. The four other products run in bf16.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from app.compat.attention import softmax_backward

# A block has enough queries for efficient matmuls, and few enough that the scores of long keys stay in the cache.
_MOST_QUERIES, _LEAST_QUERIES, _BLOCK_SCORES = 256, 128, 2**22


def blocked_forward(query: Tensor, key: Tensor, value: Tensor, scale: float, causal: bool) -> Tensor:
    """Attend over bf16 tensors of [tokens, heads, dim]. The causal diagonal is aligned to the bottom right."""
    grouped, values = _by_kv_head(query, key.shape[1]), value.transpose(0, 1).contiguous()
    blocks = _blocks(grouped, key, len(query), scale, causal)
    outputs = [torch.bmm(weights, values[:, seen]) for _, seen, weights in blocks]
    return _by_token(outputs, len(query))


def blocked_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, scale: float, causal: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the query, key and value. The last two are summed over the blocks in fp32."""
    grouped, grad = _by_kv_head(query, key.shape[1]), _by_kv_head(grad, key.shape[1])
    keys, values = key.transpose(0, 1).contiguous(), value.transpose(0, 1).contiguous()
    d_queries, d_keys, d_values = [], torch.zeros(keys.shape), torch.zeros(values.shape)
    for rows, seen, weights in _blocks(grouped, key, len(query), scale, causal):
        d_values[:, seen] += torch.bmm(weights.mT, grad[:, rows])
        d_weights = torch.bmm(grad[:, rows], values[:, seen].mT)
        d_scores = softmax_backward(d_weights, weights, -1, weights.dtype)
        d_keys[:, seen] += torch.bmm(d_scores.mT, grouped[:, rows])
        d_queries.append(torch.bmm(d_scores, keys[:, seen]))
    return _by_token(d_queries, len(query)) * scale, d_keys.mul_(scale).transpose(0, 1), d_values.transpose(0, 1)


def _blocks(
    grouped: Tensor, key: Tensor, queries: int, scale: float, causal: bool
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield each block's rows of `grouped`, the keys that it sees, and its bf16 attention weights."""
    kv_heads, group = len(grouped), grouped.shape[1] // queries
    wide, keys = grouped.float(), key.transpose(0, 1).contiguous().float()
    size = min(max(_BLOCK_SCORES // (kv_heads * group * len(key)), _LEAST_QUERIES), _MOST_QUERIES, queries)
    future = torch.full((size, size), -torch.inf).triu_(1)[:, None]
    for start in range(0, queries, size):
        count = min(size, queries - start)
        rows = slice(start * group, (start + count) * group)
        seen = slice(len(key) - (queries - start - count) if causal else len(key))
        with _through_onednn():
            scores = torch.baddbmm(wide.new_empty(()), wide[:, rows], keys[:, seen].mT, beta=0, alpha=scale)
        if causal:
            scores.view(kv_heads, count, group, -1)[..., -count:] += future[:count, :, :count]
        yield rows, seen, torch.softmax(scores, dim=-1, out=scores).to(key.dtype)


def _by_kv_head(tensor: Tensor, kv_heads: int) -> Tensor:
    """Reshape [tokens, heads, dim] to [kv_heads, tokens * heads in a group, dim], so that no key is repeated."""
    return tensor.unflatten(1, (kv_heads, -1)).transpose(0, 1).contiguous().flatten(1, 2)


def _by_token(blocks: list[Tensor], tokens: int) -> Tensor:
    """Concatenate the blocks of rows, and undo `_by_kv_head`."""
    return torch.cat(blocks, dim=1).unflatten(1, (tokens, -1)).transpose(0, 1).flatten(1, 2)


@contextmanager
def _through_onednn() -> Iterator[None]:
    """Let an fp32 product round its inputs to bf16, which sends it to oneDNN. The sums stay in fp32."""
    settings = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, settings.fp32_precision = settings.fp32_precision, "bf16"
    try:
        yield
    finally:
        settings.fp32_precision = before
