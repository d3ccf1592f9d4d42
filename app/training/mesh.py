"""This process's place among the ranks, and the model spread over them."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.nn.parallel import DistributedDataParallel

from app.config import ParallelConfig
from app.model.lora import plain_tensors
from app.model.scorer import Scorer
from app.model.tuning import decoder_layers
from app.model.weights import Weights, fill, materialize

T = TypeVar("T")


@dataclass(frozen=True)
class Mesh:
    """dp x cp ranks. The ranks of a CP group are neighbours."""

    device: torch.device
    rank: int = 0
    dp: int = 1
    cp: int = 1
    cp_group: dist.ProcessGroup | None = None
    machines: int = 1
    timeout: timedelta | None = None

    @classmethod
    def join(cls, cp: int, seconds: int = ParallelConfig.timeout) -> "Mesh":
        """A collective fails once it has waited for `seconds`."""
        timeout = timedelta(seconds=seconds)
        # On a CPU, Accelerate sees the other ranks only if it is told that there is no GPU.
        state = PartialState(cpu=not torch.cuda.is_available(), timeout=timeout)
        size = state.num_processes
        group = dist.new_subgroups(cp, timeout=timeout)[0] if cp > 1 else None
        machines = size // int(os.environ.get("LOCAL_WORLD_SIZE", size)) if size > 1 else 1
        return cls(state.device, state.process_index, size // cp, cp, group, machines, timeout)

    @property
    def size(self) -> int:
        return self.dp * self.cp

    @property
    def dp_rank(self) -> int:
        return self.rank // self.cp

    @property
    def cp_rank(self) -> int:
        return self.rank % self.cp

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def total(self, values: Tensor) -> Tensor:
        """Sum over all ranks, in place."""
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def largest(self, value: int) -> int:
        """Over all ranks, which it makes wait for each other."""
        if self.size == 1:
            return value
        values = torch.tensor(int(value), device=self.device)
        dist.all_reduce(values, dist.ReduceOp.MAX)
        return int(values)

    def collect(self, value: T) -> list[T]:
        """Every rank's, in order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def from_main(self, value: T) -> T:
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, src=0)
        return values[0]

    def host_group(self) -> dist.ProcessGroup:
        """A new group of all ranks, which needs no GPU."""
        return dist.new_group(backend="gloo", timeout=self.timeout)


def distribute(scorer: Scorer, mesh: Mesh, shards: int, weights: Weights) -> nn.Module:
    """Put the scorer on its device, in `shards` parts, and fill in the weights that it still lacks.

    Training calls the result, whose gradients are the ranks' mean.
    """
    if shards > 1:
        _shard(scorer, mesh, shards)
    materialize(scorer, mesh.device)
    fill(plain_tensors(scorer.model), weights)
    if shards > 1 or mesh.size == 1:
        return scorer
    return DistributedDataParallel(scorer, gradient_as_bucket_view=True, find_unused_parameters=_has_idle_parts(scorer))


def count_shards(parallel: ParallelConfig, ranks: int, machines: int) -> int:
    """Over how many ranks one copy of the model is spread."""
    if not parallel.shard:
        return 1
    return ranks // machines if parallel.shard_within_machine else ranks


def _shard(scorer: Scorer, mesh: Mesh, shards: int) -> None:
    if shards == mesh.size:
        ranks = init_device_mesh(mesh.device.type, (shards,))
    else:
        ranks = init_device_mesh(mesh.device.type, (mesh.size // shards, shards), mesh_dim_names=("copy", "shard"))
    policy = MixedPrecisionPolicy(
        param_dtype=torch.bfloat16 if scorer.bf16 else None, reduce_dtype=torch.float32, cast_forward_inputs=False
    )
    for layer in reversed(decoder_layers(scorer.model)):
        fully_shard(layer, mesh=ranks, mp_policy=policy)
    fully_shard(scorer, mesh=ranks, mp_policy=policy)  # the embeddings and the head, which may be tied
    for method in ("stock_losses", "generate"):
        register_fsdp_forward_method(scorer, method)


def _has_idle_parts(scorer: Scorer) -> bool:
    """Whether a step may leave weights unused: those of a vision tower, or of an expert that is its own module."""
    config = scorer.model.config
    return config.get_text_config() is not config or any(".experts.0." in name for name, _ in scorer.named_parameters())


def accumulating(module: nn.Module, last: bool) -> AbstractContextManager[object]:
    """Copies of the model meet once in a step. Shards meet for each micro-batch, so that none holds whole gradients."""
    if isinstance(module, FSDPModule):
        module.set_requires_all_reduce(last)
    return module.no_sync() if isinstance(module, DistributedDataParallel) and not last else nullcontext()


@contextmanager
def evaluating(scorer: Scorer) -> Iterator[None]:
    scorer.eval()
    # Compiling the layers again, for each of these few calls, would cost more than it saves.
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        yield
    scorer.train()
    if isinstance(scorer, FSDPModule):
        scorer.reshard()  # FSDP leaves the root's weights gathered, for a backward pass that will not come
