"""Under context parallelism, convolutions and scans trade "my tokens, all heads" for "all tokens, my heads", and back.

A scan has to go through a sample's tokens in order, but its heads are independent, as are a convolution's channels. So
each rank takes a share of the heads. Tensors are [tokens, heads, ...].
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from app.arithmetic import ceil_div
from app.batching.prefix_tree import Ints
from app.batching.segments import SegmentTree
from app.model.mixers.context import AllToAll, MixerContext

_Counts = tuple[list[int], list[int]]


def arrival_order(tree: SegmentTree) -> Ints:
    """Return the tokens in the order that `HeadSplit.scatter` gives them, which is rank by rank."""
    return np.argsort(tree.cp_ranks, kind="stable")


class HeadSplit:
    """Each CP rank gets a share of the heads. Shares may be unequal, or empty if there are fewer heads than ranks."""

    def __init__(self, context: MixerContext, heads: int) -> None:
        self._tree, self._all_to_all, self._heads = context.batch.tree, context.all_to_all, heads
        ranks = len(self._tree.counts)
        self._shares = [range(heads * rank // ranks, heads * (rank + 1) // ranks) for rank in range(ranks)]
        self.own = slice(self._shares[self._tree.cp_rank].start, self._shares[self._tree.cp_rank].stop)

    def scatter(self, *tensors: Tensor) -> list[Tensor]:
        """Return all tokens for this rank's heads. Grouped heads, as in GQA, are sent once and repeated on arrival."""
        tree, rank = self._tree, self._tree.cp_rank
        received: Sequence[Tensor] = tensors
        if len(self._shares) > 1:
            sent = [
                [_padded(tensor[:, self._groups(share, tensor.shape[1])], tree.counts[rank]) for share in self._shares]
                for tensor in tensors
            ]
            shapes = [[(count, *parts[rank].shape[1:]) for count in tree.counts] for parts in sent]
            flats = zip(self._exchange(sent, shapes), sent, strict=True)
            received = [
                _padded(flat.view(sum(tree.counts), *parts[rank].shape[1:]), len(tree)) for flat, parts in flats
            ]
        return [self._repeated(own, given.shape[1]) for own, given in zip(received, tensors, strict=True)]

    def gather(self, tensor: Tensor, tokens: int) -> Tensor:
        """Undo `scatter`, and return all heads for this rank's `tokens`."""
        counts, rank = self._tree.counts, self._tree.cp_rank
        if len(self._shares) == 1:
            return tensor
        shapes = [(counts[rank], len(share), *tensor.shape[2:]) for share in self._shares]
        [flat] = self._exchange([_padded(tensor, sum(counts)).split(counts)], [shapes])
        parts = zip(flat.split(list(map(math.prod, shapes))), shapes, strict=True)
        return torch.cat([_padded(part.view(shape), tokens) for part, shape in parts], dim=1)

    def _groups(self, share: range, groups: int) -> slice:
        size = self._heads // groups
        return slice(share.start // size, ceil_div(share.stop, size)) if share else slice(0)

    def _repeated(self, tensor: Tensor, groups: int) -> Tensor:
        size = self._heads // groups
        if size == 1:
            return tensor
        first = self.own.start % size
        return tensor.repeat_interleave(size, dim=1)[:, first : first + self.own.stop - self.own.start]

    def _exchange(self, sent: Sequence[Sequence[Tensor]], shapes: Sequence[Sequence[Sequence[int]]]) -> list[Tensor]:
        """Send each rank its part of each tensor, and return the parts received, which have `shapes`, flattened."""
        counts = [
            ([part.numel() for part in parts], list(map(math.prod, own)))
            for parts, own in zip(sent, shapes, strict=True)
        ]
        flats = (torch.cat([part.flatten() for part in parts]) for parts in sent)
        return _Exchange.apply(self._all_to_all, counts, *flats)


class _Exchange(torch.autograd.Function):
    """Several tensors share one autograd node, so that all ranks exchange their gradients in the same order."""

    @staticmethod
    def forward(ctx: Any, all_to_all: AllToAll, counts: list[_Counts], *flats: Tensor) -> tuple[Tensor, ...]:
        ctx.all_to_all, ctx.counts = all_to_all, counts
        return tuple(all_to_all(flat, out, back) for flat, (out, back) in zip(flats, counts, strict=True))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        both = zip(grads, ctx.counts, strict=True)
        return None, None, *(ctx.all_to_all(grad.contiguous(), back, out) for grad, (out, back) in both)


def idle(like: Tensor, *unused: Tensor | None) -> Tensor:
    """Return the empty result of a rank with no heads. It depends on the inputs, so their backward pass still runs."""
    return like + sum(tensor.sum().to(like.dtype) for tensor in unused if tensor is not None)


def _padded(tensor: Tensor, tokens: int) -> Tensor:
    """Pad or cut the tensor to `tokens` rows. Only a dummy batch needs either."""
    if (missing := tokens - len(tensor)) > 0:
        return torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])])
    return tensor[:tokens] if missing else tensor
