"""This module finds which node this process is on, and whether another launcher has made it a rank."""

import sys
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from urllib.parse import urlsplit

from app.config import ParallelConfig
from app.messages import UserError

DEFAULT_PORT = 29500
# These ports are below the ephemeral ones that Linux hands out to clients.
_SLURM_PORTS, _STEP_STRIDE = range(15000, 29000), 4999


@dataclass(frozen=True)
class ClusterEnv:
    nodes: int = 1
    node_rank: int = 0
    host: str = "127.0.0.1"
    port: int = 0
    """The rendezvous uses this port, or any free one if it is 0."""
    local_rank: int | None = None
    """The local rank is set only if this process is itself a rank, and so must start none."""
    local_ranks: int = 0

    @property
    def leads(self) -> bool:
        """Tell whether this is the one process that holds the output folder, chooses the checkpoint and logs to W&B."""
        return self.node_rank == 0 and not self.local_rank

    @property
    def is_rank(self) -> bool:
        return self.local_rank is not None

    @property
    def alone(self) -> bool:
        """Tell whether the command was started only once, and not once for each node or rank."""
        return self.nodes == 1 and self.local_rank is None

    def network_defaults(self) -> dict[str, str]:
        """Ranks that meet on the loopback interface also talk over it."""
        local = self.host == "localhost" or self.host.startswith("127.")
        return {"GLOO_SOCKET_IFNAME": "lo"} if local and sys.platform == "linux" else {}

    def rank_variables(self) -> dict[str, str]:
        """Return the environment variables that torchrun sets for a rank, and Slurm does not."""
        variables = {
            "RANK": self.node_rank * self.local_ranks + (self.local_rank or 0),
            "WORLD_SIZE": self.nodes * self.local_ranks,
            "LOCAL_RANK": self.local_rank,
            "LOCAL_WORLD_SIZE": self.local_ranks,
            "MASTER_ADDR": self.host,
            "MASTER_PORT": self.port,
        }
        return {name: str(value) for name, value in variables.items()}


def use_expandable_segments(environment: MutableMapping[str, str]) -> None:
    """Micro-batches differ in size, which fragments CUDA's default allocator. Call this before importing torch."""
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & set(environment):
        environment["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"


def locate(parallel: ParallelConfig, environment: Mapping[str, str]) -> ClusterEnv:
    """Find this process's place from torchrun's variables, `parallel.machines`, Slurm or Kubeflow, in that order."""
    if {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= set(environment):
        return _under_torchrun(parallel, environment)
    # Only a task of `srun` has this variable. The batch script itself has most of the others.
    tasks = int(environment.get("SLURM_STEP_NUM_TASKS", 1))
    if parallel.machines is None and tasks > 1:
        return _under_slurm(parallel, environment, tasks)
    if parallel.machines is None and {"RANK", "WORLD_SIZE"} <= set(environment) and environment["WORLD_SIZE"] != "1":
        return _under_kubeflow(parallel, environment)
    if (parallel.machines or 1) == 1:
        if not parallel.address:
            return ClusterEnv()
        return ClusterEnv(1, 0, *_address(parallel.address, _slurm_port(environment)))
    node_rank = environment.get("SLURM_NODEID") if parallel.machine_rank is None else parallel.machine_rank
    if node_rank is None:
        raise UserError("Each node needs its number. Add parallel.machine_rank=0 on the first, 1 on the next.")
    # Nodes that are numbered by hand may be in different Slurm jobs.
    port = _slurm_port(environment) if parallel.machine_rank is None else DEFAULT_PORT
    return ClusterEnv(parallel.machines or 1, int(node_rank), *_rendezvous(parallel, environment, None, port))


def _under_torchrun(parallel: ParallelConfig, environment: Mapping[str, str]) -> ClusterEnv:
    rank, ranks, local_rank = (int(environment[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
    local_ranks = int(environment.get("LOCAL_WORLD_SIZE", ranks))
    if ranks % local_ranks or rank % local_ranks != local_rank:
        raise UserError("Every node must run the same number of ranks. Change the launcher's settings.")
    address = (environment["MASTER_ADDR"], int(environment["MASTER_PORT"]))
    cluster = ClusterEnv(ranks // local_ranks, rank // local_ranks, *address, local_rank, local_ranks)
    if parallel.machines not in (None, cluster.nodes) or parallel.machine_rank not in (None, cluster.node_rank):
        raise UserError(
            f"The launcher made this node number {cluster.node_rank} of {cluster.nodes}. "
            "Add parallel.machines=null parallel.machine_rank=null."
        )
    if parallel.address is not None and _address(parallel.address) != address:
        raise UserError("The launcher has already set the rendezvous address. Add parallel.address=null.")
    return cluster


def _under_kubeflow(parallel: ParallelConfig, environment: Mapping[str, str]) -> ClusterEnv:
    """Kubeflow starts the command once in each pod, with no LOCAL_RANK. A pod is then a node, and starts its ranks.

    Newer versions count every GPU in WORLD_SIZE, and give the pods in PET_NNODES.
    """
    nodes = environment.get("PET_NNODES", environment["WORLD_SIZE"])
    node_rank = environment.get("PET_NODE_RANK", environment["RANK"])
    if not (nodes.isdecimal() and node_rank.isdecimal() and int(node_rank) < int(nodes)):
        raise UserError(
            f"The environment makes this node number {node_rank} of {nodes}, and Spanloom needs a fixed number of "
            "nodes. Add parallel.machines and parallel.machine_rank."
        )
    return ClusterEnv(int(nodes), int(node_rank), *_rendezvous(parallel, environment, None, DEFAULT_PORT))


def _under_slurm(parallel: ParallelConfig, environment: Mapping[str, str], tasks: int) -> ClusterEnv:
    nodes, node_rank, local_rank = (int(environment[f"SLURM_{n}"]) for n in ("STEP_NUM_NODES", "NODEID", "LOCALID"))
    if tasks % nodes or local_rank >= tasks // nodes:
        raise UserError("Every node must run the same number of tasks. Give srun --ntasks-per-node.")
    address = _rendezvous(parallel, environment, "127.0.0.1" if nodes == 1 else None, _slurm_port(environment))
    if tasks == nodes:
        return ClusterEnv(nodes, node_rank, *address)  # each task starts its node's ranks
    return ClusterEnv(nodes, node_rank, *address, local_rank, tasks // nodes)


def _slurm_port(environment: Mapping[str, str]) -> int:
    """Return a port that all tasks of an `srun` agree on, and that differs between jobs that may share a node."""
    if "SLURM_JOB_ID" not in environment:
        return DEFAULT_PORT
    job, step = int(environment["SLURM_JOB_ID"]), int(environment.get("SLURM_STEP_ID", 0))
    return _SLURM_PORTS[(job + _STEP_STRIDE * step) % len(_SLURM_PORTS)]


def _rendezvous(
    parallel: ParallelConfig, environment: Mapping[str, str], default_host: str | None, port: int
) -> tuple[str, int]:
    if parallel.address is not None:
        return _address(parallel.address, port)
    if (host := environment.get("MASTER_ADDR", default_host)) is None:
        raise UserError(f"The nodes need a rendezvous address. Add parallel.address=NODE_0:{DEFAULT_PORT}.")
    return host, int(environment.get("MASTER_PORT", port))


def _address(text: str, port: int = DEFAULT_PORT) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{text}")
        if parts.hostname and not parts.path:
            return parts.hostname, parts.port or port
    except ValueError:
        pass
    raise UserError(f"parallel.address is {text}. Set it to HOST or HOST:PORT.")
