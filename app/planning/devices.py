"""This module finds the node's GPUs, and the memory that each rank has."""

import re
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch

from app.config import Config, Precision, TrainConfig
from app.config.topology import Hardware
from app.messages import UserError, first_line

# A dry run that plans for GPUs on a node without one assumes an 80 GB card.
_USUAL_GPU_GIB = 79
# These files hold a container's memory limit, under cgroups v2 and v1.
_MEMORY_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


@dataclass(frozen=True)
class Device:
    type: str
    memory: float
    """One rank has this many bytes. It is the total, not the free memory, so that each start of a run plans alike."""


def find_hardware(nodes: int, started_ranks: int | None = None) -> Hardware:
    gpus = torch.cuda.device_count()
    if gpus:
        _require_usable_gpu()
    return Hardware(gpus, gpus > 0 and torch.cuda.get_device_capability(0) >= (8, 0), nodes, started_ranks)


def _require_usable_gpu() -> None:
    """The driver counts a GPU even where this build of torch cannot compute on it."""
    build, on_cpu = f"torch {torch.__version__}", "To train on the CPU, set CUDA_VISIBLE_DEVICES to nothing."
    try:
        with warnings.catch_warnings(action="ignore"):  # torch warns of the same faults that are reported below
            major, minor = torch.cuda.get_device_capability(0)
    except RuntimeError as error:
        if "too old" not in str(error):
            raise UserError(f"There is a GPU, but CUDA cannot start: {first_line(error)} {on_cpu}") from None
        raise UserError(
            f"The NVIDIA driver is too old for {build}, which needs CUDA {torch.version.cuda}. Update the driver, or "
            f"install a build of torch for the CUDA version that nvidia-smi shows. {on_cpu}"
        ) from None
    built_for = [int(number) for number in re.findall(r"(?:sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    if built_for and 10 * major + minor < (oldest := min(built_for)):
        raise UserError(
            f"The {torch.cuda.get_device_name(0)} has compute capability {major}.{minor}, and {build} has kernels only "
            f"from {oldest / 10}. Install a build of torch for an older CUDA version, such as 12.6. {on_cpu}"
        )


def planned_hardware(config: Config) -> Hardware:
    """Return the hardware for a dry run, which assumes that a GPU that this node lacks would support bf16."""
    found = find_hardware(config.parallel.machines or 1)
    return replace(found, bf16=True) if not found.gpus and _plans_for_gpus(config.train) else found


def _plans_for_gpus(train: TrainConfig) -> bool:
    """A dry run plans for GPUs if `train.device_memory` is set, or if it asks for bf16, which is rare on a CPU."""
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
