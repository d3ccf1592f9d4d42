"""What this node has to compute on."""

from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch

from app.config import Config, Precision, TrainConfig
from app.config.topology import Hardware

# What a dry run plans for on a node that has no GPU: an 80 GB card.
_USUAL_GPU_GIB = 79
# Where a container's limit is found, under cgroups v2 and v1.
_MEMORY_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


@dataclass(frozen=True)
class Device:
    """What one rank computes on."""

    type: str
    memory: float
    """In bytes, for this rank. The total and not what is free, so that each start of a run plans alike."""


def find_hardware(nodes: int, started_ranks: int | None = None) -> Hardware:
    gpus = torch.cuda.device_count()
    return Hardware(gpus, gpus > 0 and torch.cuda.get_device_capability(0) >= (8, 0), nodes, started_ranks)


def planned_hardware(config: Config) -> Hardware:
    """For a dry run, which takes a GPU that is not here to be one that computes in bf16."""
    found = find_hardware(config.parallel.machines or 1)
    return replace(found, bf16=True) if not found.gpus and _plans_for_gpus(config.train) else found


def _plans_for_gpus(train: TrainConfig) -> bool:
    """bf16 is all but unused on a CPU, so it too is taken to mean that."""
    return train.dry_run and (train.device_memory is not None or train.precision is Precision.bf16)


def find_device(train: TrainConfig, ranks_per_node: int) -> Device:
    memory: float
    if torch.cuda.device_count():
        kind, memory = "cuda", torch.cuda.get_device_properties(0).total_memory
    elif _plans_for_gpus(train):
        kind, memory = "cuda", _USUAL_GPU_GIB * 2**30
    else:
        kind, memory = "cpu", _host_memory() / ranks_per_node
    return Device(kind, memory if train.device_memory is None else train.device_memory * 2**30)


def _host_memory() -> int:
    limits = [path.read_text().strip() for path in _MEMORY_LIMITS if path.exists()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])
