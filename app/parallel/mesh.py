"""This process's place among the ranks."""

import os
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState
from torch import Tensor

from app.config import ParallelConfig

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
    host_group: dist.ProcessGroup | None = None
    """For values on the host. Sent through NCCL, each would make the host wait for all that the GPU has queued."""

    @classmethod
    def join(cls, cp: int, seconds: int = ParallelConfig.timeout) -> "Mesh":
        """A collective fails once it has waited for `seconds`."""
        timeout = timedelta(seconds=seconds)
        # On a CPU, Accelerate sees the other ranks only if it is told that there is no GPU.
        state = PartialState(cpu=not torch.cuda.is_available(), timeout=timeout)
        size = state.num_processes
        group = dist.new_subgroups(cp, timeout=timeout)[0] if cp > 1 else None
        machines = size // int(os.environ.get("LOCAL_WORLD_SIZE", size)) if size > 1 else 1
        mesh = cls(state.device, state.process_index, size // cp, cp, group, machines, timeout)
        return replace(mesh, host_group=mesh.new_host_group()) if size > 1 else mesh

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

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        """Sum over all ranks, in place and on the device."""
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def all_reduce_max(self, value: int) -> int:
        """Over all ranks, whose hosts it makes wait for each other."""
        if self.size == 1:
            return value
        values = torch.tensor(int(value))
        dist.all_reduce(values, dist.ReduceOp.MAX, group=self.host_group)
        return int(values)

    def barrier(self) -> None:
        self.all_reduce_max(0)

    def all_gather_object(self, value: T) -> list[T]:
        """Every rank's, in order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def broadcast_object(self, value: T) -> T:
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, src=0, group=self.host_group)
        return values[0]

    def new_host_group(self) -> dist.ProcessGroup:
        """Of all ranks."""
        return dist.new_group(backend="gloo", timeout=self.timeout)
