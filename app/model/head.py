"""The output layer and the cross-entropy, over supervised positions only and a chunk at a time."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from app.model.kernels.matmul import add_weight_gradient, product, weight_gradient
from app.model.kernels.switch import active
from app.model.precision import master_of

# Logits in one chunk. A GPU needs larger chunks to keep its matrix units busy.
CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**28}
_TILED_CHUNK_LOGITS = 2**26


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its logits after the output layer. The start-up check catches anything else."""

    scale: float = 1.0
    softcap: float | None = None

    def apply_(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits.mul_(self.scale)
        if self.softcap is not None:
            logits.div_(self.softcap).tanh_().mul_(self.softcap)
        return logits

    def slope(self, scores: Tensor) -> Tensor | None:
        """The derivative at the logits that became these `scores`. None where it is 1."""
        if self.softcap is not None:
            return (scores / self.softcap).square_().neg_().add_(1).mul_(self.scale)
        return None if self.scale == 1 else scores.new_full((1, 1), self.scale)


@dataclass(frozen=True)
class ChunkedHead:
    """Takes `hidden` [targets, dim] and the token that each row predicts. Products run in the weight's type."""

    transform: LogitTransform = LogitTransform()
    tiled: bool = False
    """Whether memory is short, so that the chunks are small."""
    most_rows: int | None = None
    """A limit on the rows of a chunk, beside that on its logits."""

    def token_losses(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, tokens: Tensor) -> Tensor:
        """The negative log-probability of each token. A backward pass computes the logits again."""
        return _TokenLosses.apply(hidden.to(weight.dtype), weight, bias, tokens, self)

    def summed_loss(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, tokens: Tensor, shares: Tensor | None = None
    ) -> Tensor:
        """The sum of `token_losses` times their `shares`, at less cost. With no tokens it still has a gradient."""
        return _SummedLoss.apply(hidden.to(weight.dtype), weight, bias, tokens, self, shares)

    @torch.no_grad()
    def scores(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """For evaluation: each token's loss, and whether it is the model's first choice."""
        losses = torch.empty(len(tokens), dtype=torch.float32, device=hidden.device)
        correct = torch.empty_like(losses, dtype=torch.bool)
        for rows in _chunks(hidden, weight, self):
            logits = product(hidden[rows].to(weight.dtype), weight, bias)
            correct[rows] = logits.argmax(dim=-1) == tokens[rows]
            losses[rows] = _cross_entropy(logits, tokens[rows], self.transform)
        return losses, correct


def chunk_logits(device_type: str, fused: bool, tiled: bool = False) -> int:
    """Return the most logits in one chunk. The Triton kernel keeps no fp32 copy, so its chunks are larger."""
    if device_type == "cpu":
        return CHUNK_LOGITS["cpu"]
    return (_TILED_CHUNK_LOGITS if tiled else CHUNK_LOGITS["cuda"]) * (2 if fused else 1)


class _SummedLoss(torch.autograd.Function):
    """Takes each chunk's gradient while its logits are at hand, so they are neither kept nor recomputed."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        tokens: Tensor,
        head: ChunkedHead,
        shares: Tensor | None,
    ) -> Tensor:
        total, *gradients = _differentiate(hidden, weight, bias, tokens, head, ctx.needs_input_grad[1], shares)
        ctx.save_for_backward(weight, *gradients)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # With one dimension, the factor stays in fp32. As a scalar, CUDA would first round it to the gradient's type.
        factor = grad.view(1)
        weight, d_hidden, d_weight, d_bias = ctx.saved_tensors
        if d_weight is not None and active().linear == "fused":
            master = master_of(weight)
            master.grad = (
                d_weight.float().mul_(factor) if master.grad is None else master.grad.addcmul_(d_weight, factor)
            )
            d_weight = None
        return *(None if own is None else own.mul_(factor) for own in (d_hidden, d_weight, d_bias)), None, None, None


class _TokenLosses(torch.autograd.Function):
    """For a loss that weighs the tokens by their own result, which no chunk can know in the forward pass."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, tokens: Tensor, head: ChunkedHead
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, tokens)
        ctx.head = head
        losses = torch.empty(len(tokens), dtype=torch.float32, device=hidden.device)
        for rows in _chunks(hidden, weight, head):
            losses[rows] = _cross_entropy(product(hidden[rows], weight, bias), tokens[rows], head.transform)
        return losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, tokens = ctx.saved_tensors
        _, *gradients = _differentiate(hidden, weight, bias, tokens, ctx.head, ctx.needs_input_grad[1], grad)
        return *gradients, None, None


def _chunks(hidden: Tensor, weight: Tensor, head: ChunkedHead) -> list[slice]:
    """The fewest equal runs of rows whose logits fit a chunk."""
    most = head.most_rows or max(chunk_logits(hidden.device.type, _is_fused(), head.tiled) // len(weight), 1)
    count = math.ceil(len(hidden) / most)
    return [slice(len(hidden) * at // count, len(hidden) * (at + 1) // count) for at in range(count)]


def _differentiate(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    tokens: Tensor,
    head: ChunkedHead,
    trains_weight: bool,
    shares: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """The sum of each token's loss times its share, and the gradients of that sum."""
    total = hidden.new_zeros((), dtype=torch.float32)
    d_hidden = torch.empty_like(hidden)
    d_weight: Tensor | None = None
    d_bias = None if bias is None else torch.zeros_like(bias, dtype=torch.float32)
    for rows in _chunks(hidden, weight, head):
        own_shares = None if shares is None else shares[rows]
        losses, d_logits = _loss_and_gradient(
            product(hidden[rows], weight, bias), tokens[rows], own_shares, head.transform
        )
        total += (losses if own_shares is None else losses * own_shares).sum()
        if d_bias is not None:
            d_bias += d_logits.sum(dim=0, dtype=torch.float32)
        d_hidden[rows] = product(d_logits, weight.T)
        if trains_weight and (active().linear == "fused" or (_is_fused() and not weight.is_cpu)):
            d_weight = add_weight_gradient(d_weight, d_logits, hidden[rows])
        elif trains_weight:
            part = weight_gradient(d_logits, hidden[rows], weight)
            d_weight = part if d_weight is None else d_weight.float().add_(part)
            del part
        del d_logits  # before the next chunk's are made
    if trains_weight and d_weight is None:
        d_weight = torch.zeros_like(weight)
    return total, d_hidden, d_weight, d_bias


def _is_fused() -> bool:
    return active().head == "triton"


def _fused(logits: Tensor, tokens: Tensor, shares: Tensor | None, transform: LogitTransform, gradient: bool) -> Tensor:
    from app.model.kernels.cross_entropy import cross_entropy_  # which imports Triton

    return cross_entropy_(logits, tokens, shares, transform.scale, transform.softcap, gradient)


def _cross_entropy(logits: Tensor, tokens: Tensor, transform: LogitTransform) -> Tensor:
    if _is_fused():
        return _fused(logits, tokens, None, transform, gradient=False)
    return F.cross_entropy(transform.apply_(logits.float()), tokens, reduction="none")


def _loss_and_gradient(
    logits: Tensor, tokens: Tensor, shares: Tensor | None, transform: LogitTransform
) -> tuple[Tensor, Tensor]:
    """Return each row's loss, and its gradient times its share. The logits are overwritten."""
    if _is_fused():
        return _fused(logits, tokens, shares, transform, gradient=True), logits
    wanted = tokens[:, None]
    scores = transform.apply_(logits.float())
    slope = transform.slope(scores)
    if shares is not None:
        slope = shares[:, None] if slope is None else slope * shares[:, None]
    log_probs = torch.log_softmax(scores, dim=-1, out=scores)
    picked = log_probs.gather(1, wanted)
    # The gradient is the probability, less 1 at the wanted token. That difference is taken before any rounding.
    d_logits, d_wanted = log_probs.exp_(), picked.expm1()
    if slope is not None:
        d_logits.mul_(slope)
        d_wanted *= slope.expand_as(d_logits).gather(1, wanted)
    return -picked[:, 0], d_logits.to(logits.dtype).scatter_(1, wanted, d_wanted.to(logits.dtype))
