"""This module finds the cheapest changes that make a job fit: another layout, a cheaper method, or more GPUs."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from app.config import Config, Layout, Optimizer, Quantize
from app.config.execution import (
    CHECKPOINTING,
    MAX_TOKENS,
    OFFLOAD,
    RECOMPUTE_ATTENTION,
    RECOMPUTE_LAYERS,
    TILING,
    Execution,
    MemorySettings,
)
from app.config.resolved import resolve
from app.config.topology import Hardware
from app.config.validation.run import validate
from app.messages import UserError, silenced
from app.planning.devices import Device
from app.planning.fitting import check_model, fitted
from app.planning.footprint import Footprint
from app.planning.planner import fullest_load, make_plan, usable_memory
from app.training.job import Job

Changes = dict[str, Any]
"""A set of changes maps dotted config keys to their new values."""

_GPUS_PER_NODE, _MOST_GPUS, _LORA_RANK = 8, 1024, 16
_ADAM_8BIT = {"optimizer.name": Optimizer.adamw8bit}
_LORA = {"lora.rank": _LORA_RANK}
_NF4 = {"model.quantize": Quantize.nf4}
_COSTS = {
    "lora.rank": "an adapter trains in place of the model, and needs a learning rate near 2e-4",
    "model.quantize": "the frozen weights have 4 bits",
    "optimizer.name": "Adam's moments have 8 bits",
}


@dataclass(frozen=True)
class Alternative:
    overrides: list[str]
    need: float
    cost: str


def alternatives(job: Job, device: Device, steps: int) -> list[Alternative]:
    """Return another layout if one fits. Otherwise return the mildest method and the fewest extra GPUs that fit."""
    search, ranks = _Search(job, device, steps), job.config.topology.world_size
    with silenced():
        if same_step := search.first(search.layouts(ranks)):
            return [same_step]
        methods = search.first(method | layout for method in search.methods() for layout in search.layouts(ranks))
        counts = [2**power for power in range(_MOST_GPUS.bit_length()) if 2**power > ranks and device.type == "cuda"]
        more_gpus = search.first(layout for count in counts for layout in search.layouts(count))
        if not (methods or more_gpus):
            pairs = ((method, count) for count in counts for method in search.methods())
            methods = search.first(method | layout for method, count in pairs for layout in search.layouts(count))
    return [found for found in (methods, more_gpus) if found]


class _Search:
    def __init__(self, job: Job, device: Device, steps: int) -> None:
        self._job, self._device, self._steps = job, device, steps
        self._given, self._topology = job.config.given, job.config.topology

    def methods(self) -> list[Changes]:
        """Return the memory-saving methods that change the training's result, the mildest first."""
        lora = _LORA if self._given.lora.rank is None else {}
        if self._given.optimizer.name is Optimizer.muon:  # 8-bit Adam would be another method, and would save little
            return [lora, lora | _NF4]
        return [_ADAM_8BIT, lora, lora | _NF4, lora | _NF4 | _ADAM_8BIT]

    def layouts(self, ranks: int) -> Iterator[Changes]:
        """Yield the layouts for this many ranks, least traffic first. Each leaves memory settings to the planner."""
        settings: Changes = dict.fromkeys([CHECKPOINTING, RECOMPUTE_LAYERS, RECOMPUTE_ATTENTION, OFFLOAD, TILING])
        if self._given.collator.layout is not Layout.packed:
            settings[MAX_TOKENS] = None
        per_node = self._topology.ranks_per_node
        if ranks == self._topology.world_size:
            yield settings
        else:
            per_node = min(ranks, max(per_node, _GPUS_PER_NODE))
            settings["parallel.machines"] = ranks // per_node if ranks > per_node else None
        has_experts = bool(self._job.model.traits.experts)
        for cp in (degree for degree in range(1, per_node + 1) if ranks > 1 and per_node % degree == 0):
            layout = {"parallel.dp": ranks // cp, "parallel.cp": cp, "parallel.shard": True}
            for ep in (per_node, 1) if has_experts else (1,):
                yield settings | layout | {"parallel.shard_within_machine": False, "parallel.ep": ep}

    def first(self, candidates: Iterable[Changes]) -> Alternative | None:
        return next(filter(None, map(self._if_it_fits, candidates)), None)

    def _if_it_fits(self, changes: Changes) -> Alternative | None:
        now = replace(self._given, parallel=replace(self._given.parallel, dp=self._topology.dp))
        changes = {
            key: value for key, value in changes.items() if functools.reduce(getattr, key.split("."), now) != value
        }
        given, job, device = _changed(now, changes), self._job, self._device
        nodes = given.parallel.machines or self._topology.nodes
        try:
            validate(given)
            config = resolve(given, Hardware(bf16=job.config.model.bf16, nodes=nodes), job.config.data)
            execution = fitted(Execution.given(given, job.objective.bidirectional), job.model, job.data.longest)
            job = replace(job, config=config, execution=execution)
            if not changes or not self._may_fit(job):
                return None
            check_model(job, job.data.longest)
            plan = make_plan(job, device, config.batches, self._steps)
        except UserError:  # the change does not suit this model, or the other settings
            return None
        if not plan.fits:
            return None
        costs = [cost for key, cost in _COSTS.items() if key in changes] or ["the same steps"]
        if (ranks := config.topology.world_size) > self._topology.world_size:
            costs.append(f"{ranks} GPUs")
        return Alternative([_override(*change) for change in changes.items()], plan.need, "; ".join(costs))

    def _may_fit(self, job: Job) -> bool:
        """Check a lower bound on the job's memory, which needs no survey of the data."""
        footprint = Footprint(job, self._device.type)
        load, leanest = fullest_load(1, job.data.longest, job.config.topology.cp), MemorySettings(1, True, True, True)
        return sum(footprint.memory(load, leanest).values()) <= usable_memory(self._device)


def _changed(config: Config, changes: Changes) -> Config:
    for key, value in changes.items():
        group, name = key.split(".")
        config = replace(config, **{group: replace(getattr(config, group), **{name: value})})
    return config


def _override(key: str, value: Any) -> str:
    return f"{key.removesuffix('.name')}={'null' if value is None else str(value).lower()}"
