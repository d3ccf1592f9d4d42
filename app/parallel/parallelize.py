"""This module puts a model on its ranks, replicated or sharded, and measures and scales its gradient there."""

from contextlib import AbstractContextManager
from typing import Protocol

import torch
from torch import Tensor, nn

from app.model.adapters.lora import plain_tensors
from app.model.forward import ModelWithLoss
from app.model.weights.reading import Weights, fill, local_part, materialize
from app.parallel.collectives import CollectiveLog
from app.parallel.fsdp import Sharded
from app.parallel.mesh import Mesh
from app.parallel.replicated import Replicated


class Parallelized(Protocol):
    """Every rank makes the same calls, apart from `recover`."""

    gradient_divisor: int
    """The ranks' sum of gradients is divided by this number."""
    gradient_copies: int
    """This many ranks end up with each element of the gradient."""
    can_recover: bool

    def computing(self) -> AbstractContextManager[None]:
        """Return the context that must surround any use of the model."""

    def start_pass(self, last: bool) -> None:
        """Prepare for one of a step's forward and backward passes."""

    def recover(self) -> None:
        """After an exception, make ready to run the same pass again. The step's gradients will be of no use."""

    def copy_to_write(self, master: nn.Parameter) -> Tensor | None:
        """Return the bf16 copy of a weight, if the next step can use one that the caller writes in its update."""

    def finish_gradients(self) -> None:
        """After a step's passes, leave the reduced fp32 gradients on the parameters."""


def parallelize(loss_model: ModelWithLoss, mesh: Mesh, weights: Weights, log: CollectiveLog) -> Parallelized:
    """Shard the model if the mesh says so, give it memory on its device, and load the weights that it lacks."""
    sharded = Sharded(loss_model, mesh, log) if mesh.topology.sharded else None
    materialize(loss_model, mesh.device)
    fill(plain_tensors(loss_model.model), weights)
    return sharded or Replicated(loss_model, mesh)


def squared_norm_share(model: nn.Module, copies: int) -> Tensor:
    """Return this rank's part of the squared gradient norm, where `copies` ranks hold each element. Parts add up."""
    norm = nn.utils.get_total_norm(_local_gradients(model))
    return norm.to(next(model.parameters()).device, torch.float64).square() / copies


def clip_factor(norm: float, max_norm: float | None) -> float:
    """Return the factor that scales a gradient of this `norm` down to `max_norm`, or 1 if it is within the limit."""
    if max_norm is None or norm <= max_norm:
        return 1.0
    return max_norm / (norm + 1e-6)  # as in `clip_grad_norm_`, which fails on the experts' separate mesh


@torch.no_grad()
def scale_gradients(model: nn.Module, factor: float) -> None:
    if factor != 1:
        for gradient in _local_gradients(model):
            gradient.mul_(factor)


def _local_gradients(model: nn.Module) -> list[Tensor]:
    gradients = (local_part(parameter.grad) for parameter in model.parameters() if parameter.grad is not None)
    return [gradient for gradient in gradients if gradient.numel()]
