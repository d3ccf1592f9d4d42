"""The gradient's norm over all ranks, and clipping by it."""

import torch
from torch import Tensor, nn

from app.model.weights import local_part


def squared_norm_share(model: nn.Module, copies: int) -> Tensor:
    """This rank's part of the squared norm, where `copies` ranks hold each element. The ranks' parts add up."""
    norm = nn.utils.get_total_norm(_local_gradients(model))
    return norm.to(next(model.parameters()).device, torch.float64).square() / copies


def clip_factor(norm: float, max_norm: float | None) -> float:
    """Return what scales a gradient of this `norm` down to `max_norm`. That is 1 for one within the limit."""
    if max_norm is None or norm <= max_norm:
        return 1.0
    return max_norm / (norm + 1e-6)  # as in torch's own function, which fails on experts' other mesh


@torch.no_grad()
def scale_gradients(model: nn.Module, factor: float) -> None:
    if factor != 1:
        for gradient in _local_gradients(model):
            gradient.mul_(factor)


def _local_gradients(model: nn.Module) -> list[Tensor]:
    gradients = (local_part(parameter.grad) for parameter in model.parameters() if parameter.grad is not None)
    return [gradient for gradient in gradients if gradient.numel()]
