"""Put a model on its ranks, replicated or sharded, behind one interface."""

from contextlib import AbstractContextManager
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from app.config import ParallelConfig
from app.model.forward import ModelWithLoss
from app.model.lora import plain_tensors
from app.model.weights import Weights, fill, materialize
from app.parallel.collectives import CollectiveLog
from app.parallel.fsdp import Sharded
from app.parallel.mesh import Mesh
from app.parallel.replicated import Replicated


class Parallelized(Protocol):
    """Every rank makes the same calls, apart from `recover`."""

    gradient_divisor: int
    """What the ranks' sum of gradients is divided by."""
    gradient_copies: int
    """How many ranks end up with each element of the gradient."""
    can_recover: bool

    def computing(self) -> AbstractContextManager[None]:
        """Around any use of the model."""

    def start_pass(self, last: bool) -> None:
        """Before each of a step's passes."""

    def recover(self) -> None:
        """After an exception, make ready to run the same pass again. The step's gradients will be of no use."""

    def finish_gradients(self) -> None:
        """After a step's passes, leave the reduced fp32 gradients on the parameters."""


def count_shards(parallel: ParallelConfig, ranks: int, machines: int) -> int:
    """Over how many ranks one copy of the model is spread."""
    if not parallel.shard:
        return 1
    return ranks // machines if parallel.shard_within_machine else ranks


def parallelize(
    loss_model: ModelWithLoss, mesh: Mesh, shards: int, weights: Weights, log: CollectiveLog
) -> Parallelized:
    """Put the scorer on its device, in `shards` parts, and fill in the weights that it still lacks."""
    sharded = Sharded(loss_model, mesh, shards, log) if shards > 1 else None
    materialize(loss_model, mesh.device)
    fill(plain_tensors(loss_model.model), weights)
    return sharded or Replicated(loss_model, mesh)


def squared_norm_share(model: nn.Module, copies: int) -> Tensor:
    """This rank's part of the gradient's squared norm. The ranks' parts add up to the whole."""
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    local = [gradient.to_local() if isinstance(gradient, DTensor) else gradient for gradient in gradients]
    norm = nn.utils.get_total_norm([gradient for gradient in local if gradient.numel()])
    return norm.to(next(model.parameters()).device, torch.float64).square() / copies
