"""The gradient's norm over all ranks, and clipping by it."""

import torch
from torch import Tensor, nn

from app.model.weights import local_part


def squared_norm_share(model: nn.Module, copies: int) -> Tensor:
    """This rank's part of the squared norm, where `copies` ranks hold each element. The ranks' parts add up."""
    norm = nn.utils.get_total_norm(_local_gradients(model))
    return norm.to(next(model.parameters()).device, torch.float64).square() / copies


@torch.no_grad()
def clip(model: nn.Module, norm: float, max_norm: float | None) -> None:
    """Scale a gradient of this `norm` down to `max_norm`. One within the limit is not touched."""
    if max_norm is not None and norm > max_norm:
        factor = max_norm / (torch.tensor(norm) + 1e-6)  # torch's own, whose function fails on experts' other mesh
        for gradient in _local_gradients(model):
            gradient.mul_(factor)


def _local_gradients(model: nn.Module) -> list[Tensor]:
    gradients = (local_part(parameter.grad) for parameter in model.parameters() if parameter.grad is not None)
    return [gradient for gradient in gradients if gradient.numel()]
