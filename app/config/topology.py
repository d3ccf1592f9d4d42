"""This module settles how many ranks a run has and how they are arranged, from the config and the hardware."""

import math
from dataclasses import dataclass

from app.arithmetic import round_up
from app.config.schema import ParallelConfig
from app.messages import UserError, warn


@dataclass(frozen=True)
class Hardware:
    gpus: int = 0
    """Each node has this many GPUs."""
    bf16: bool = False
    """The GPUs can compute in bf16."""
    nodes: int = 1
    started_ranks: int | None = None
    """Another launcher, such as torchrun, has started this many ranks on each node. None means that none has."""


@dataclass(frozen=True)
class Topology:
    dp: int = 1
    cp: int = 1
    nodes: int = 1
    shards: int = 1
    """FSDP shards one copy of the model over this many ranks. 1 means no sharding."""
    timeout: int = ParallelConfig.timeout
    """A collective waits this many seconds for the other ranks."""
    ep: int = 1
    """Each layer's experts are divided among this many ranks. The number divides `shards`."""

    def __str__(self) -> str:
        return f"dp {self.dp} x cp {self.cp}" + (f", ep {self.ep}," if self.ep > 1 else "")

    @property
    def world_size(self) -> int:
        return self.dp * self.cp

    @property
    def ranks_per_node(self) -> int:
        return self.world_size // self.nodes

    @property
    def sharded(self) -> bool:
        return self.shards > 1


def resolve_topology(parallel: ParallelConfig, hardware: Hardware, dry_run: bool = False) -> Topology:
    """Arrange the ranks on the hardware. A dry run may plan for more GPUs than there are."""
    cp, nodes, gpus = parallel.cp, hardware.nodes, hardware.gpus
    if hardware.started_ranks is None:
        dp = parallel.dp or max(gpus // cp, 1) * nodes
    else:
        dp = _dp_of_started_ranks(parallel, nodes, hardware.started_ranks)
    if dp % nodes:
        raise UserError(
            f"parallel.dp={dp} is not a multiple of the {nodes} nodes, and a CP group cannot span nodes. "
            f"Add parallel.dp={round_up(dp, nodes)}."
        )
    ranks_per_node = dp * cp // nodes
    if 0 < gpus < ranks_per_node and not dry_run:
        raise UserError(_too_few_gpus(dp, cp, hardware))
    if ranks_per_node < gpus and parallel.dp is None and hardware.started_ranks is None:
        warn(f"parallel.cp={cp} leaves {gpus - ranks_per_node} of the {gpus} GPUs idle.")

    shards = 1
    if parallel.shard:
        shards = ranks_per_node if parallel.shard_within_machine else dp * cp
        if shards == 1:
            warn("parallel.shard has no effect on one rank.")
    if shards % parallel.ep:
        ranks = "each node's ranks" if parallel.shard_within_machine else "parallel.dp x parallel.cp"
        raise UserError(
            f"parallel.ep={parallel.ep} must divide {ranks}, which is {shards}. Change the number of ranks, or add "
            f"parallel.ep={math.gcd(shards, parallel.ep)}."
        )
    return Topology(dp, cp, nodes, shards, parallel.timeout, parallel.ep)


def _dp_of_started_ranks(parallel: ParallelConfig, nodes: int, ranks_per_node: int) -> int:
    cp, ranks = parallel.cp, nodes * ranks_per_node
    if ranks_per_node % cp:
        raise UserError(
            f"A CP group cannot span nodes, and parallel.cp={cp} does not divide the {ranks_per_node} ranks that "
            f"the launcher started on each. Add parallel.cp={ranks_per_node}, or change the number of ranks."
        )
    if parallel.dp not in (None, ranks // cp):
        raise UserError(f"The launcher started {ranks} ranks. Add parallel.dp={ranks // cp}.")
    return ranks // cp


def _too_few_gpus(dp: int, cp: int, hardware: Hardware) -> str:
    gpus, nodes = hardware.gpus, hardware.nodes
    if hardware.started_ranks is not None:
        fix = "Start fewer ranks, and let each see all of the GPUs"
    elif cp <= gpus:
        fix = f"Add parallel.dp={gpus // cp * nodes}"
    else:
        fix = f"Add parallel.cp={gpus} parallel.dp={nodes}"
    where = " on each node" if nodes > 1 else ""
    return f"parallel.dp={dp} parallel.cp={cp} needs {dp * cp // nodes} GPUs{where}; there are {gpus}. {fix}."
