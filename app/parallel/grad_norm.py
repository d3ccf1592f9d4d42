"""The gradient's norm over all ranks, and clipping by it."""

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor


def squared_norm_share(model: nn.Module, copies: int) -> Tensor:
    """This rank's part of the squared norm, where `copies` ranks hold each element. The ranks' parts add up."""
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    local = [gradient.to_local() if isinstance(gradient, DTensor) else gradient for gradient in gradients]
    norm = nn.utils.get_total_norm([gradient for gradient in local if gradient.numel()])
    return norm.to(next(model.parameters()).device, torch.float64).square() / copies


def clip(model: nn.Module, norm: float, max_norm: float | None) -> None:
    """Scale a gradient of this `norm` down to `max_norm`. One within the limit is not touched."""
    if max_norm is not None and norm > max_norm:
        nn.utils.clip_grads_with_norm_(model.parameters(), max_norm, torch.tensor(norm))
