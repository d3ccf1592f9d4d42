"""A head turns the hidden states at the targets into a loss. Logits exist only there, and a chunk at a time."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from app.model.kernels.matmul import add_weight_gradient, product, weight_gradient
from app.model.kernels.switch import active
from app.model.precision import master_of

# Logits in one chunk. A GPU needs larger chunks to keep its matrix units busy.
CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**28}
_TILED_CHUNK_LOGITS = 2**26

RowFunction = Callable[[Tensor, slice], Tensor]
"""This takes the logits or the hidden states of some targets, and their place among all targets of the pass."""
RowGradient = Callable[[Tensor, slice], Tensor]
"""This takes a chunk's raw logits, which it may overwrite, and their rows. It returns the logits' gradient."""


class ObjectiveHead(NamedTuple):
    """An objective's own head is a function that returns a value, or a row of values, for each target."""

    function: RowFunction
    reads_hidden: bool
    is_summed: bool = False
    """If true, only the sum of the rows is needed, and only its first value is differentiated."""


@dataclass(frozen=True)
class LogitTransform:
    """A model may scale and cap its logits after the output layer. The start-up check catches any other change."""

    scale: float = 1.0
    softcap: float | None = None

    def applied(self, logits: Tensor) -> Tensor:
        scaled = logits if self.scale == 1 else logits * self.scale
        return scaled if self.softcap is None else (scaled / self.softcap).tanh() * self.softcap

    def apply_(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits.mul_(self.scale)
        if self.softcap is not None:
            logits.div_(self.softcap).tanh_().mul_(self.softcap)
        return logits

    def slope(self, scores: Tensor) -> Tensor | None:
        """Return the derivative at the logits that became these `scores`, or None if it is always 1."""
        if self.softcap is not None:
            return (scores / self.softcap).square_().neg_().add_(1).mul_(self.scale)
        return None if self.scale == 1 else scores.new_full((1, 1), self.scale)


@dataclass(frozen=True)
class ChunkedHead:
    """The head takes `hidden` [targets, dim] and the token that each row predicts. Matmuls use the weight's dtype."""

    transform: LogitTransform = LogitTransform()
    tiled: bool = False
    """A tiled head uses smaller chunks, for when memory is short."""
    most_rows: int | None = None
    """This sets the most rows in a chunk, in place of the limit on its logits."""
    equal_chunks: bool = True
    """If false, each chunk but the last is full, so that the peak memory does not depend on the number of rows."""

    def token_losses(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, tokens: Tensor) -> Tensor:
        """Return the negative log-probability of each token. The backward pass recomputes the logits."""

        def losses(logits: Tensor, rows: slice) -> Tensor:
            return _cross_entropy(logits, tokens[rows], self.transform)

        def gradient(grad: Tensor, logits: Tensor, rows: slice) -> Tensor:
            return _loss_and_gradient(logits, tokens[rows], grad[rows], self.transform)[1]

        return _PerTarget.apply(hidden.to(weight.dtype), weight, bias, self, losses, gradient)

    def mapped(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, function: RowFunction) -> Tensor:
        """Apply any differentiable function to each chunk of fp32 logits. The backward pass computes both again."""

        def values(logits: Tensor, rows: slice) -> Tensor:
            return function(self.transform.applied(logits.float()), rows)

        @torch.enable_grad()
        def gradient(grad: Tensor, logits: Tensor, rows: slice) -> Tensor:
            return torch.autograd.grad(values(logits.requires_grad_(), rows), logits, grad[rows])[0]

        return _PerTarget.apply(hidden.to(weight.dtype), weight, bias, self._for_function(weight), values, gradient)

    def summed(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, function: RowFunction) -> Tensor:
        """Return the sum of `mapped`'s rows as one row, at less cost. Only its first value has a gradient."""

        @torch.enable_grad()
        def sums_and_gradient(logits: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
            sums = function(self.transform.applied(logits.requires_grad_().float()), rows).sum(dim=0)
            return sums.detach(), torch.autograd.grad(sums[0], logits)[0]

        head = self._for_function(weight)
        return _Summed.apply(hidden.to(weight.dtype), weight, bias, head, sums_and_gradient)[None]

    def _for_function(self, weight: Tensor) -> "ChunkedHead":
        """An objective's function makes several copies of a chunk, so its chunks are smaller."""
        rows = self.most_rows or max(mapped_logits(weight.device.type) // len(weight), 1)
        return replace(self, most_rows=rows, equal_chunks=False)

    def summed_loss(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, tokens: Tensor, scales: Tensor | None = None
    ) -> Tensor:
        """Return the sum of `token_losses` times `scales`, at less cost. With no tokens it still has a gradient."""

        def sum_and_gradient(logits: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
            if not len(logits):
                return logits.new_zeros(1, dtype=torch.float32), logits
            own_scales = None if scales is None else scales[rows]
            losses, d_logits = _loss_and_gradient(logits, tokens[rows], own_scales, self.transform)
            return (losses if own_scales is None else losses * own_scales).sum()[None], d_logits

        return _Summed.apply(hidden.to(weight.dtype), weight, bias, self, sum_and_gradient)[0]

    @torch.no_grad()
    def scores(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's loss, and whether the token is the model's first choice."""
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


def mapped_logits(device_type: str) -> int:
    """Return the most logits in a chunk for an objective's own function, which may make several fp32 copies."""
    return chunk_logits(device_type, fused=False, tiled=True)


class _Summed(torch.autograd.Function):
    """The forward pass takes each chunk's gradient at once, so the logits are neither kept nor recomputed.

    `of_chunk` returns some sums over a chunk's rows, and the gradient of the first of them.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        head: ChunkedHead,
        of_chunk: Callable[[Tensor, slice], tuple[Tensor, Tensor]],
    ) -> Tensor:
        found = []

        def gradient(logits: Tensor, rows: slice) -> Tensor:
            sums, d_logits = of_chunk(logits, rows)
            found.append(sums)
            return d_logits

        ctx.save_for_backward(weight, *_differentiate(hidden, weight, bias, head, gradient, ctx.needs_input_grad[1]))
        return torch.stack(found or [of_chunk(hidden.new_empty(0, len(weight)), slice(0, 0))[0]]).sum(dim=0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # With one dimension, the factor stays in fp32. As a scalar, CUDA would first round it to the gradient's type.
        factor = grad[:1]
        weight, d_hidden, d_weight, d_bias = ctx.saved_tensors
        if d_weight is not None and active().linear == "fused":
            master = master_of(weight)
            master.grad = (
                d_weight.float().mul_(factor) if master.grad is None else master.grad.addcmul_(d_weight, factor)
            )
            d_weight = None
        return *(None if own is None else own.mul_(factor) for own in (d_hidden, d_weight, d_bias)), None, None


class _PerTarget(torch.autograd.Function):
    """This returns a result for each target. Its gradient comes later, so the backward pass recomputes the logits."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: ChunkedHead, values: Any, gradient: Any
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias)
        ctx.head, ctx.gradient = head, gradient
        found = [values(product(hidden[rows], weight, bias), rows) for rows in _chunks(hidden, weight, head)]
        return torch.cat(found or [values(hidden.new_empty(0, len(weight)), slice(0, 0))])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, weight, bias), gradient = ctx.saved_tensors, functools.partial(ctx.gradient, grad)
        return *_differentiate(hidden, weight, bias, ctx.head, gradient, ctx.needs_input_grad[1]), None, None, None


def _chunks(hidden: Tensor, weight: Tensor, head: ChunkedHead) -> list[slice]:
    """Split the rows into the fewest slices whose logits fit a chunk."""
    most = head.most_rows or max(chunk_logits(hidden.device.type, _is_fused(), head.tiled) // len(weight), 1)
    if not head.equal_chunks:
        return [slice(start, min(start + most, len(hidden))) for start in range(0, len(hidden), most)]
    count = math.ceil(len(hidden) / most)
    return [slice(len(hidden) * at // count, len(hidden) * (at + 1) // count) for at in range(count)]


def _differentiate(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, head: ChunkedHead, gradient: RowGradient, trains_weight: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return the gradients of the hidden states, the weight and the bias."""
    d_hidden = torch.empty_like(hidden)
    d_weight: Tensor | None = None
    d_bias = None if bias is None else torch.zeros_like(bias, dtype=torch.float32)
    for rows in _chunks(hidden, weight, head):
        d_logits = gradient(product(hidden[rows], weight, bias), rows)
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
    return d_hidden, d_weight, d_bias


def _is_fused() -> bool:
    return active().head == "triton"


def _fused(logits: Tensor, tokens: Tensor, scales: Tensor | None, transform: LogitTransform, gradient: bool) -> Tensor:
    from app.model.kernels.cross_entropy import cross_entropy_  # which imports Triton

    return cross_entropy_(logits, tokens, scales, transform.scale, transform.softcap, gradient)


def _cross_entropy(logits: Tensor, tokens: Tensor, transform: LogitTransform) -> Tensor:
    if _is_fused() and len(tokens):
        return _fused(logits, tokens, None, transform, gradient=False)
    return F.cross_entropy(transform.apply_(logits.float()), tokens, reduction="none")


def _loss_and_gradient(
    logits: Tensor, tokens: Tensor, scales: Tensor | None, transform: LogitTransform
) -> tuple[Tensor, Tensor]:
    """Return each row's loss, and its gradient times its scale. The logits are overwritten."""
    if _is_fused():
        return _fused(logits, tokens, scales, transform, gradient=True), logits
    wanted = tokens[:, None]
    scores = transform.apply_(logits.float())
    slope = transform.slope(scores)
    if scales is not None:
        slope = scales[:, None] if slope is None else slope * scales[:, None]
    log_probs = torch.log_softmax(scores, dim=-1, out=scores)
    picked = log_probs.gather(1, wanted)
    # The gradient is the probability, less 1 at the wanted token. That difference is taken before any rounding.
    d_logits, d_wanted = log_probs.exp_(), picked.expm1()
    if slope is not None:
        d_logits.mul_(slope)
        d_wanted *= slope.expand_as(d_logits).gather(1, wanted)
    return -picked[:, 0], d_logits.to(logits.dtype).scatter_(1, wanted, d_wanted.to(logits.dtype))
