"""Put a model on its ranks, replicated or sharded, behind one interface."""

from contextlib import AbstractContextManager
from typing import Protocol

from torch import Tensor, nn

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
