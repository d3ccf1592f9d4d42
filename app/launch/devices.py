"""A config's degrees and precision, fitted to the machines that it runs on."""

from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch

from app.config import Config, Precision
from app.launch.cluster import ClusterEnv
from app.messages import UserError, warn

# What a dry run plans for on a machine that has no GPU: an 80 GB card.
_USUAL_GPU_GIB = 79
# Where a container's limit is found, under cgroups v2 and v1.
_MEMORY_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


@dataclass(frozen=True)
class Device:
    """What one rank computes on."""

    type: str
    memory: float
    """In bytes, for this rank. The total and not what is free, so that each start of a run plans alike."""
    machines: int = 1


def find_device(config: Config, machines: int) -> Device:
    """bf16 is all but unused on a CPU, so in a dry run it is taken to mean a plan for GPUs."""
    memory: float
    if torch.cuda.device_count():
        kind, memory = "cuda", torch.cuda.get_device_properties(0).total_memory
    elif config.train.dry_run and config.train.precision is Precision.bf16:
        kind, memory = "cuda", _USUAL_GPU_GIB * 2**30
    else:
        local_ranks = (config.parallel.dp or 1) * config.parallel.cp / machines
        kind, memory = "cpu", _host_memory() / local_ranks
    given = config.train.device_memory
    return Device(kind, memory if given is None else given * 2**30, machines)


def _host_memory() -> int:
    limits = [path.read_text().strip() for path in _MEMORY_LIMITS if path.exists()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])


def count_gpus() -> tuple[int, bool]:
    """On this machine, and whether they compute in bf16."""
    gpus = torch.cuda.device_count()
    return gpus, gpus > 0 and torch.cuda.get_device_capability(0) >= (8, 0)


def fit_to_devices(config: Config, gpus: int, bf16: bool, cluster: ClusterEnv | None = None) -> Config:
    """Settle `parallel.dp` and `train.precision=auto`. `gpus` are this machine's, and `bf16` is theirs."""
    cluster, parallel = cluster or ClusterEnv(), config.parallel
    cp, machines = parallel.cp, cluster.machines
    dp = parallel.dp or max(gpus // cp, 1) * machines
    if cluster.local_rank is not None:
        dp = _launchers_dp(config, cluster)
    if dp % machines:
        raise UserError(
            f"parallel.dp={dp} does not divide among {machines} machines, and a CP group stays inside one. "
            f"Add parallel.dp={dp + -dp % machines}."
        )
    local = dp * cp // machines
    if 0 < gpus < local and not config.train.dry_run:
        fix = f"parallel.dp={gpus // cp * machines}" if cp <= gpus else f"parallel.cp={gpus} parallel.dp={machines}"
        fix = f"Add {fix}" if cluster.local_rank is None else "Start fewer ranks, and let each see all of the GPUs"
        where = " on each machine" * (machines > 1)
        raise UserError(f"parallel.dp={dp} parallel.cp={cp} needs {local} GPUs{where}; there are {gpus}. {fix}.")
    if local < gpus and parallel.dp is None and cluster.local_rank is None:
        warn(f"parallel.cp={cp} leaves {gpus - local} of the {gpus} GPUs idle.")
    if parallel.shard and (local if parallel.shard_within_machine else dp * cp) == 1:
        warn("parallel.shard has no effect on one rank.")
    precision = config.train.precision
    if precision is Precision.auto:
        precision = Precision.bf16 if bf16 else Precision.fp32
    elif precision is Precision.bf16 and gpus and not bf16 and not config.train.dry_run:
        raise UserError("This GPU does not compute in bf16. Add train.precision=fp32.")
    return replace(config, parallel=replace(parallel, dp=dp), train=replace(config.train, precision=precision))


def _launchers_dp(config: Config, cluster: ClusterEnv) -> int:
    cp, ranks = config.parallel.cp, cluster.machines * cluster.local_ranks
    if cluster.local_ranks % cp:
        raise UserError(
            f"A CP group stays inside a machine, and parallel.cp={cp} does not divide the {cluster.local_ranks} "
            f"ranks that the launcher started on each. Add parallel.cp={cluster.local_ranks}, or start others."
        )
    if config.parallel.dp not in (None, ranks // cp):
        raise UserError(f"The launcher started {ranks} ranks. Add parallel.dp={ranks // cp}.")
    return ranks // cp
