"""This module lays out the ranks of a run, and makes their process groups.

Rank r has the coordinates of element r of a [dp_replicate, dp_shard, cp] grid, so a CP group is a run of neighbours.
Without sharding, dp_shard is 1. With it, FSDP shards over dp_shard and cp together, and replicates over the rest.
Expert parallelism regroups the ranks of those shards: an EP group is a run of neighbours too.
"""

from dataclasses import dataclass, field
from datetime import timedelta
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from accelerate import PartialState
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from app.config.topology import Topology

T = TypeVar("T")

DIMS = ("dp_replicate", "dp_shard", "cp")
SHARD_DIMS = ("dp_shard", "cp")


@dataclass(frozen=True)
class Mesh:
    """A run of one rank has no process groups, and its collectives do nothing.

    A group is made only where it is used. NCCL makes each one in a collective over all ranks, even a group of one rank.
    """

    device: torch.device
    topology: Topology = field(default_factory=Topology)
    rank: int = 0
    loss_group: dist.ProcessGroup | None = None
    """This group has all ranks. They take different tokens, so their losses and gradients add up."""
    host_group: dist.ProcessGroup | None = None
    """This gloo group carries host values. Through NCCL, each would make the host wait for the GPU's whole queue."""
    cp_group: dist.ProcessGroup | None = None

    @classmethod
    def join(cls, topology: Topology) -> "Mesh":
        # On a CPU, Accelerate sees the other ranks only if it is told that there is no GPU.
        state = PartialState(cpu=not torch.cuda.is_available(), timeout=timedelta(seconds=topology.timeout))
        return cls.over_world(state.device, topology) if topology.world_size > 1 else cls(state.device, topology)

    @classmethod
    def over_world(cls, device: torch.device, topology: Topology) -> "Mesh":
        """Make the groups once torch.distributed is initialised. `init_device_mesh` would not set their timeout."""
        cp_group = _new_group(topology, ("cp",)) if topology.cp > 1 else None
        groups = _new_group(topology, DIMS), _new_group(topology, DIMS, "gloo"), cp_group
        return cls(device, topology, dist.get_rank(), *groups)

    @property
    def size(self) -> int:
        return self.topology.world_size

    @property
    def dp_rank(self) -> int:
        return self.rank // self.topology.cp

    @property
    def cp_rank(self) -> int:
        return self.rank % self.topology.cp

    @property
    def ep_rank(self) -> int:
        return self.rank % self.topology.ep

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def new_fsdp_mesh(self) -> DeviceMesh:
        """Return the mesh that `fully_shard` takes: one dimension, or two for HSDP."""
        shards = _new_group(self.topology, SHARD_DIMS)
        if shards.size() == self.size:
            return DeviceMesh.from_group(shards, self.device.type)
        groups, grid = [_new_group(self.topology, ("dp_replicate",)), shards], _grid(self.topology).flatten(1)
        return DeviceMesh.from_group(groups, self.device.type, grid, mesh_dim_names=("replicate", "shard"))

    def new_expert_mesh(self) -> DeviceMesh:
        """Return the ranks as [shard, ep], after a dimension "replicate" if there are several copies of the model."""
        topology = self.topology
        grid = _grid(topology).view(-1, topology.shards // topology.ep, topology.ep).squeeze(0)
        groups = [_group_along(grid, [axis], topology.timeout) for axis in range(grid.ndim)]
        names = ("replicate", "shard", "ep")[-grid.ndim :]
        return DeviceMesh.from_group(groups, self.device.type, grid, mesh_dim_names=names)

    def new_host_group(self) -> dist.ProcessGroup:
        """Make another gloo group of all ranks, for collectives that run beside the training's."""
        return _new_group(self.topology, DIMS, "gloo")

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        """Sum over the loss group, in place and on the device."""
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

    def meets_others(self, seconds: float | None) -> bool:
        """Return whether all ranks reach a barrier within any time limit. After a False, the host group is unusable."""
        if seconds is None or self.host_group is None:
            self.barrier()
            return True
        try:
            return dist.barrier(self.host_group, async_op=True).wait(timedelta(seconds=seconds))
        except RuntimeError:
            return False

    def all_gather_object(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.host_group is not None:
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def broadcast_object(self, value: T) -> T:
        """Return rank 0's value."""
        values = [value]
        if self.host_group is not None:
            dist.broadcast_object_list(values, src=0, group=self.host_group)
        return values[0]


def _grid(topology: Topology) -> Tensor:
    dp_shard = topology.shards // topology.cp if topology.sharded else 1
    return torch.arange(topology.world_size).view(-1, dp_shard, topology.cp)


def _new_group(topology: Topology, dims: tuple[str, ...], backend: str | None = None) -> dist.ProcessGroup:
    """Make the group of the ranks that differ from this one only along `dims`. Every rank must call this."""
    return _group_along(_grid(topology), [DIMS.index(dim) for dim in dims], topology.timeout, backend)


def _group_along(grid: Tensor, axes: list[int], timeout: int, backend: str | None = None) -> dist.ProcessGroup:
    others = [axis for axis in range(grid.ndim) if axis not in axes]
    members = grid.permute(*others, *axes).flatten(len(others))
    groups = members.reshape(-1, members.shape[-1]).tolist()
    return cast(dist.ProcessGroup, dist.new_subgroups_by_enumeration(groups, timedelta(seconds=timeout), backend)[0])
