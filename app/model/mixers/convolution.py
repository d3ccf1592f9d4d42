"""This module runs short causal convolutions over a segment tree, so that each token sees its true predecessors."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from app.batching.microbatch import moved
from app.batching.segments import SegmentTree
from app.model.mixers.context import MixerContext
from app.model.mixers.heads import HeadSplit, arrival_order, idle


class _Rows(NamedTuple):
    """These indices lay a tree out as one long sequence, in which each branch follows a copy of its predecessors."""

    length: int
    of_tokens: Tensor
    of_copies: Tensor
    copied: Tensor
    """Each token that has copies is listed once."""
    sources: Tensor
    """Each copy has the index of its token in `copied`."""


def convolve(
    context: MixerContext,
    stock: Callable[..., Tensor],
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
) -> Tensor:
    """Replace `causal_conv1d_fn` on [rows, channels, width]. The `stock` function still does the arithmetic."""
    rows, channels, width = hidden_states.shape
    reach, split = (weight.shape[-1] - 1) * dilation, HeadSplit(context, channels)
    layout = context.derived(("convolution", reach), lambda: _lay_out(context.batch.tree, reach, weight.device))
    [tokens] = split.scatter(hidden_states.transpose(1, 2).flatten(0, 1))
    weight, bias = weight[split.own], None if bias is None else bias[split.own]
    if len(weight):
        sequence = tokens.new_zeros(layout.length, tokens.shape[1]).index_copy_(0, layout.of_tokens, tokens)
        # The cast makes the backward pass sum the gradients of a token's many copies in fp32.
        copies = tokens.index_select(0, layout.copied).float().index_select(0, layout.sources)
        sequence.index_copy_(0, layout.of_copies, copies.to(tokens.dtype))
        options = {"activation": activation} | ({} if dilation == 1 else {"dilation": dilation})
        tokens = stock(sequence.T.contiguous()[None], weight, bias, **options)[0].T.index_select(0, layout.of_tokens)
    else:
        tokens = idle(tokens, weight, bias)
    return split.gather(tokens, rows * width).reshape(rows, width, channels).transpose(1, 2)


def _lay_out(tree: SegmentTree, reach: int, device: torch.device) -> _Rows:
    sequence, places = tree.with_predecessors(reach)
    order, is_copy = arrival_order(tree), sequence >= 0
    is_copy[places] = False
    copied, sources = np.unique(np.argsort(order)[sequence[is_copy]], return_inverse=True)
    indices = (places[order], np.flatnonzero(is_copy), copied, sources)
    return _Rows(len(sequence), *(moved(torch.from_numpy(index), device) for index in indices))
