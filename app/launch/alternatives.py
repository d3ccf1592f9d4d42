"""The cheapest changes that would make a job fit: another layout, a cheaper method of training, or more GPUs."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedModel

from app.config import Config, Layout, Optimizer, Quantize
from app.config.execution import (
    CHECKPOINTING,
    MAX_TOKENS,
    OFFLOAD,
    RECOMPUTE_ATTENTION,
    RECOMPUTE_LAYERS,
    TILING,
    MemorySettings,
)
from app.config.resolved import ResolvedConfig, resolve
from app.config.topology import Hardware
from app.config.validation.run import validate
from app.launch.devices import Device
from app.launch.footprint import Footprint
from app.launch.job import check_model
from app.launch.planner import fullest_load, make_plan, usable_memory
from app.messages import UserError, silenced
from app.model.build import model_shape
from app.model.traits import ModelTraits
from app.training.job import Job

Changes = dict[str, Any]
"""Values by dotted key."""

_GPUS_PER_NODE, _MOST_GPUS, _LORA_RANK = 8, 1024, 16
_ADAM_8BIT, _LORA, _NF4 = (
    {"optimizer.name": Optimizer.adamw8bit},
    {"lora.rank": _LORA_RANK},
    {"model.quantize": Quantize.nf4},
)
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
    """Another layout if one is enough. Otherwise the mildest method that fits these GPUs, and the fewest more GPUs."""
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
        self._shapes: dict[str, PreTrainedModel] = {}

    def methods(self) -> list[Changes]:
        """Those that change what is trained, the mildest first."""
        lora = _LORA if self._given.lora.rank is None else {}
        return [_ADAM_8BIT, lora, lora | _NF4, lora | _NF4 | _ADAM_8BIT]

    def layouts(self, ranks: int) -> Iterator[Changes]:
        """For this many ranks, in rising order of their traffic. Each leaves the memory settings to the planner."""
        open_keys = [
            CHECKPOINTING,
            RECOMPUTE_LAYERS,
            RECOMPUTE_ATTENTION,
            OFFLOAD,
            TILING,
            *([] if self._given.collator.layout is Layout.packed else [MAX_TOKENS]),
        ]
        settings: Changes = dict.fromkeys(open_keys)
        per_node = self._topology.ranks_per_node
        if ranks == self._topology.world_size:
            yield settings
        else:
            per_node = min(ranks, max(per_node, _GPUS_PER_NODE))
            settings["parallel.machines"] = ranks // per_node if ranks > per_node else None
        has_experts = bool(ModelTraits(self._shape(self._job.config)).experts)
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
            config = replace(resolve(given, Hardware(bf16=job.config.model.bf16, nodes=nodes)), data=job.config.data)
            if not changes or not self._may_fit(config):
                return None
            check_model(config, self._shape(config).config, job.data.longest)
            plan = make_plan(replace(job, config=config), device, config.batches, self._steps)
        except UserError:  # the change does not suit this model, or the other settings
            return None
        if not plan.fits or plan.need is None:
            return None
        costs = [cost for key, cost in _COSTS.items() if key in changes] or ["the same steps"]
        if (ranks := config.topology.world_size) > self._topology.world_size:
            costs.append(f"{ranks} GPUs")
        return Alternative([_override(*change) for change in changes.items()], plan.need, "; ".join(costs))

    def _may_fit(self, config: ResolvedConfig) -> bool:
        """A lower bound, which needs no survey of the data."""
        footprint = Footprint(self._shape(config), config, self._device.type)
        load, leanest = fullest_load(1, self._job.data.longest, config.topology.cp), MemorySettings(1, True, True, True)
        return sum(footprint.memory(load, leanest).values()) <= usable_memory(self._device)

    def _shape(self, config: ResolvedConfig) -> PreTrainedModel:
        if (key := repr(config.model)) not in self._shapes:
            self._shapes[key] = model_shape(config.model, self._job.tokens)
        return self._shapes[key]


def _changed(config: Config, changes: Changes) -> Config:
    for key, value in changes.items():
        group, name = key.split(".")
        config = replace(config, **{group: replace(getattr(config, group), **{name: value})})
    return config


def _override(key: str, value: Any) -> str:
    return f"{key.removesuffix('.name')}={'null' if value is None else str(value).lower()}"
