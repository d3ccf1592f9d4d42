"""The output layer and the cross-entropy, over supervised positions only and a chunk at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig

from app.model.matmul import product, weight_gradient

# Logits in one chunk. A GPU needs larger chunks to keep its matrix units busy.
CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**28}


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its logits after the output layer. The check at start catches anything else."""

    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "LogitTransform":
        def factor(name: str) -> float:
            return getattr(config, name, None) or 1.0

        scale = factor("logit_scale") * factor("lm_head_multiplier") / factor("logits_scaling")
        return cls(scale, getattr(config, "final_logit_softcapping", None))


def _chunks(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, transform: LogitTransform
) -> Iterator[tuple[slice, Tensor]]:
    """Rows of `hidden` [targets, dim] and their fp32 logits."""
    size = max(CHUNK_LOGITS.get(hidden.device.type, CHUNK_LOGITS["cpu"]) // len(weight), 1)
    for start in range(0, len(hidden), size):
        rows = slice(start, start + size)
        logits = product(hidden[rows], weight, bias).float()
        if transform.scale != 1:
            logits.mul_(transform.scale)
        if transform.softcap is not None:
            logits.div_(transform.softcap).tanh_().mul_(transform.softcap)
        yield rows, logits


def token_losses(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, tokens: Tensor, transform: LogitTransform
) -> Tensor:
    """The negative log-probability of each token. A backward pass computes the logits again."""
    return _TokenLosses.apply(hidden, weight, bias, tokens, transform)


def summed_loss(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, tokens: Tensor, transform: LogitTransform
) -> Tensor:
    """The sum of `token_losses`, at less cost. With no tokens it is a zero that still has a gradient."""
    return _SummedLoss.apply(hidden, weight, bias, tokens, transform)


class _SummedLoss(torch.autograd.Function):
    """Takes each chunk's gradient while its logits are at hand, so they are neither kept nor recomputed."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, tokens: Tensor, transform: LogitTransform
    ) -> Tensor:
        total, *gradients = _differentiate(hidden, weight, bias, tokens, transform, ctx.needs_input_grad[1])
        ctx.save_for_backward(*gradients)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if saved is None else saved.mul_(grad) for saved in ctx.saved_tensors), None, None


class _TokenLosses(torch.autograd.Function):
    """For a loss that weighs the tokens by their own result, which no chunk can know in the forward pass."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, tokens: Tensor, transform: LogitTransform
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, tokens)
        ctx.transform, ctx.autocast = transform, torch.is_autocast_enabled(hidden.device.type)
        losses = torch.empty(len(tokens), dtype=torch.float32, device=hidden.device)
        for rows, logits in _chunks(hidden, weight, bias, transform):
            losses[rows] = F.cross_entropy(logits, tokens[rows], reduction="none")
        return losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, tokens = ctx.saved_tensors
        with torch.autocast(grad.device.type, torch.bfloat16, enabled=ctx.autocast):
            _, *gradients = _differentiate(hidden, weight, bias, tokens, ctx.transform, ctx.needs_input_grad[1], grad)
        return *gradients, None, None


def _differentiate(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    tokens: Tensor,
    transform: LogitTransform,
    trains_weight: bool,
    shares: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """The summed loss, and the gradients of that sum with each token's loss times its share."""
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    total = hidden.new_zeros((), dtype=torch.float32)
    d_hidden = torch.empty_like(hidden)
    d_weight: Tensor | None = None
    d_bias = None if bias is None else torch.zeros_like(bias, dtype=torch.float32)
    hidden, weight = hidden.to(dtype), weight.to(dtype)

    for rows, logits in _chunks(hidden, weight, bias, transform):
        wanted = tokens[rows, None]
        log_probs = torch.log_softmax(logits, dim=-1, out=None if transform.softcap else logits)
        total -= log_probs.gather(1, wanted).sum()
        d_logits = log_probs.exp_().scatter_add_(1, wanted, log_probs.new_full(wanted.shape, -1))
        if transform.softcap is not None:
            d_logits.mul_(logits.div_(transform.softcap).square_().neg_().add_(1))
        if transform.scale != 1:
            d_logits.mul_(transform.scale)
        if shares is not None:
            d_logits.mul_(shares[rows, None])
        if d_bias is not None:
            d_bias += d_logits.sum(dim=0)
        d_logits = d_logits.to(dtype)
        d_hidden[rows] = product(d_logits, weight.T)
        if trains_weight:
            part = weight_gradient(d_logits, hidden[rows], weight)
            d_weight = part.float() if d_weight is None else d_weight.add_(part)
            del part  # before the next chunk's is made
    if trains_weight and d_weight is None:
        d_weight = torch.zeros_like(weight, dtype=torch.float32)
    return total, d_hidden, d_weight, d_bias
