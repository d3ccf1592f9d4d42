"""The ranks of a run as one named `DeviceMesh`, and the process groups that derive from it.

Rank r has the coordinates of element r of a [dp_replicate, dp_shard, cp] grid, so a CP group is a run of neighbours.
Without sharding, dp_shard is 1. With it, FSDP shards over dp_shard and cp together, and replicates over the rest.
Expert parallelism regroups the ranks of those shards: an EP group is a run of neighbours too.
"""

from dataclasses import dataclass, field
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from app.config.topology import Topology

T = TypeVar("T")

DIMS = ("dp_replicate", "dp_shard", "cp")
BATCH_DIMS = ("dp_replicate", "dp_shard")
"""Ranks that differ along these take different samples."""
LOSS_DIMS = DIMS
"""Ranks that differ along these take different tokens, so their losses and gradients add up."""
SHARD_DIMS = ("dp_shard", "cp")


@dataclass(frozen=True)
class Mesh:
    """A run of one rank has no process groups, and its collectives do nothing."""

    device: torch.device
    topology: Topology = field(default_factory=Topology)
    device_mesh: DeviceMesh | None = None
    loss_group: dist.ProcessGroup | None = None
    host_group: dist.ProcessGroup | None = None
    """For values on the host. Sent through NCCL, each would make the host wait for all that the GPU has queued."""

    @classmethod
    def join(cls, topology: Topology) -> "Mesh":
        # On a CPU, Accelerate sees the other ranks only if it is told that there is no GPU.
        state = PartialState(cpu=not torch.cuda.is_available(), timeout=timedelta(seconds=topology.timeout))
        return cls.over_world(state.device, topology) if topology.world_size > 1 else cls(state.device, topology)

    @classmethod
    def over_world(cls, device: torch.device, topology: Topology) -> "Mesh":
        """Once torch.distributed is initialised. `init_device_mesh` would not give the groups `parallel.timeout`."""
        groups = [_new_group(topology, (dim,)) for dim in DIMS]
        device_mesh = DeviceMesh.from_group(groups, device.type, _grid(topology), mesh_dim_names=DIMS)
        return cls(device, topology, device_mesh, _new_group(topology, LOSS_DIMS), _new_group(topology, DIMS, "gloo"))

    @property
    def size(self) -> int:
        return self.topology.world_size

    @property
    def rank(self) -> int:
        return self._coordinate(DIMS)

    @property
    def dp_rank(self) -> int:
        return self._coordinate(BATCH_DIMS)

    @property
    def cp_rank(self) -> int:
        return self._coordinate(("cp",))

    @property
    def ep_rank(self) -> int:
        return self.rank % self.topology.ep

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def cp_group(self) -> dist.ProcessGroup | None:
        return None if self.device_mesh is None else self.device_mesh.get_group("cp")

    def new_fsdp_mesh(self) -> DeviceMesh:
        """As `fully_shard` takes it: one dimension, or two for HSDP."""
        assert self.device_mesh is not None
        shards = _new_group(self.topology, SHARD_DIMS)
        if shards.size() == self.size:
            return DeviceMesh.from_group(shards, self.device.type)
        groups, grid = [self.device_mesh.get_group("dp_replicate"), shards], _grid(self.topology).flatten(1)
        return DeviceMesh.from_group(groups, self.device.type, grid, mesh_dim_names=("replicate", "shard"))

    def new_expert_mesh(self) -> DeviceMesh:
        """The same ranks, with those that share one copy of the model divided into [shard, ep]."""
        topology = self.topology
        grid = _grid(topology).view(-1, topology.shards // topology.ep, topology.ep)
        groups = [_group_along(grid, [axis], topology.timeout) for axis in range(grid.ndim)]
        return DeviceMesh.from_group(groups, self.device.type, grid, mesh_dim_names=("replicate", "shard", "ep"))

    def new_host_group(self) -> dist.ProcessGroup:
        """Of all ranks, for collectives that run beside the training's."""
        return _new_group(self.topology, DIMS, "gloo")

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        """Over the loss group, in place and on the device."""
        if self.loss_group is not None:
            dist.all_reduce(values, group=self.loss_group)
        return values

    def all_reduce_max(self, value: int) -> int:
        return self.all_reduce_maxima([value])[0]

    def all_reduce_maxima(self, values: list[int]) -> list[int]:
        if self.host_group is None:
            return values
        maxima = torch.tensor(values, dtype=torch.int64)
        dist.all_reduce(maxima, dist.ReduceOp.MAX, group=self.host_group)
        return maxima.tolist()

    def barrier(self) -> None:
        if self.host_group is not None:
            dist.barrier(self.host_group)

    def all_gather_object(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.host_group is not None:
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def broadcast_object(self, value: T) -> T:
        """Rank 0's."""
        values = [value]
        if self.host_group is not None:
            dist.broadcast_object_list(values, src=0, group=self.host_group)
        return values[0]

    def _coordinate(self, dims: tuple[str, ...]) -> int:
        """This rank's index along these dimensions, flattened."""
        if self.device_mesh is None:
            return 0
        index = 0
        for dim in dims:
            index = index * self.device_mesh.size(DIMS.index(dim)) + self.device_mesh.get_local_rank(dim)
        return index


def _grid(topology: Topology) -> Tensor:
    dp_shard = topology.shards // topology.cp if topology.sharded else 1
    return torch.arange(topology.world_size).view(-1, dp_shard, topology.cp)


def _new_group(topology: Topology, dims: tuple[str, ...], backend: str | None = None) -> dist.ProcessGroup:
    """The ranks that differ from this one only along `dims`. Every rank must ask."""
    return _group_along(_grid(topology), [DIMS.index(dim) for dim in dims], topology.timeout, backend)


def _group_along(grid: Tensor, axes: list[int], timeout: int, backend: str | None = None) -> dist.ProcessGroup:
    others = [axis for axis in range(grid.ndim) if axis not in axes]
    members = grid.permute(*others, *axes).flatten(len(others))
    groups = members.reshape(-1, members.shape[-1]).tolist()
    return dist.new_subgroups_by_enumeration(groups, timedelta(seconds=timeout), backend)[0]
