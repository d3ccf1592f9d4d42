"""The head's Triton kernel turns a chunk's logits into their gradient in place, with no fp32 copy of them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK, _WARPS = 8192, 16


@triton.jit
def _scores(logits: tl.tensor, SCALE: tl.constexpr, SOFTCAP: tl.constexpr) -> tl.tensor:
    scores = logits.to(tl.float32) * SCALE
    if SOFTCAP > 0:
        scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)  # this is tanh
    return scores


@triton.jit
def cross_entropy_kernel(
    logits: tl.tensor,
    tokens: tl.tensor,
    shares: tl.tensor,
    losses: tl.tensor,
    VOCABULARY: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    GRADIENT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program takes one row. It sweeps the row for the softmax's denominator, and again to write the gradient."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCABULARY
    token = tl.load(tokens + row)
    wanted = _scores(tl.load(logits + token), SCALE, SOFTCAP)

    # The other tokens are summed apart from the target, so that a nearly certain token keeps its small gradient.
    largest = wanted
    others = tl.zeros_like(wanted)
    for start in range(0, VOCABULARY, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < VOCABULARY
        scores = _scores(tl.load(logits + columns, mask=inside, other=0), SCALE, SOFTCAP)
        scores = tl.where(inside & (columns != token), scores, -float("inf"))
        new_largest = tl.maximum(largest, tl.max(scores))
        others = others * tl.exp(largest - new_largest) + tl.sum(tl.exp(scores - new_largest))
        largest = new_largest
    total = others + tl.exp(wanted - largest)
    tl.store(losses + row, largest - wanted + tl.log(total))

    if GRADIENT:
        factor = SCALE / total
        if shares is not None:
            factor *= tl.load(shares + row).to(tl.float32)
        tl.debug_barrier()  # no thread may overwrite the target's logit before all have read it
        for start in range(0, VOCABULARY, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            inside = columns < VOCABULARY
            scores = _scores(tl.load(logits + columns, mask=inside, other=0), SCALE, SOFTCAP)
            gradient = tl.where(columns == token, -others, tl.exp(scores - largest)) * factor
            if SOFTCAP > 0:
                gradient *= 1 - scores * scores / (SOFTCAP * SOFTCAP)
            tl.store(logits + columns, gradient.to(logits.dtype.element_ty), mask=inside)


def cross_entropy_(
    logits: Tensor, tokens: Tensor, shares: Tensor | None, scale: float, softcap: float | None, gradient: bool
) -> Tensor:
    """Return each row's loss. With `gradient`, the logits become the gradient of the losses times their shares."""
    assert logits.is_contiguous()
    rows, vocabulary = logits.shape
    losses = logits.new_empty(rows, dtype=torch.float32)
    shares = None if shares is None else shares.contiguous()
    constants = vocabulary, float(scale), float(softcap or 0), gradient, _BLOCK
    cross_entropy_kernel[(rows,)](logits, tokens.contiguous(), shares, losses, *constants, num_warps=_WARPS)
    return losses
