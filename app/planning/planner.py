"""The planner chooses the token budget, checkpointing, tiling, offloading and compiling, where the config has null.

Each combination gets an estimated memory and time. The fastest that fits is taken, and cheaper ones are lined up in
case the estimate was too low. Nothing is timed, so a resumed run chooses the same.
"""

import bisect
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from app.arithmetic import ceil_div
from app.batching.attention_plan import gather_limit
from app.batching.budgets import KEEPS_SHARING, BudgetSurvey, longest_unit, sample_steps
from app.config import Layout
from app.config.batches import BatchSettings
from app.config.execution import CHECKPOINTING, COMPILE, MAX_TOKENS, OFFLOAD, TILING, Execution, MemorySettings
from app.data.stream import Stream
from app.model.experts.function import is_quantized
from app.model.traits import Architecture, ModelTraits
from app.planning.devices import Device
from app.planning.footprint import Footprint, RankLoad
from app.training.job import Job

# The share of a device's memory that an estimate may fill. The rest is for its error and for fragmentation.
_USABLE = {"cpu": 0.75, "cuda": 0.9}
# A pass's fixed cost (reading the weights, adding to the gradients, launching kernels) takes as long as so many tokens.
_PASS_TOKENS = {"cpu": 64, "cuda": 1024}
_SHARDED_PASSES = 4  # a sharded pass has this many times that cost, to gather weights and scatter gradients
_RECOMPUTING = 1 / 3  # recomputing adds a forward pass, which is this share of a forward and a backward pass
_ATTENTION_SLOWER = 2  # attention takes this many times as long as the other matmuls, per FLOP
_LAYER_COUNTS = 14  # at most this many values of train.recompute_layers are tried
_TILED, _OFFLOADED = 1.15, 1.1  # guessed slowdowns, from an extra MLP forward and two copies of each layer's input
_AS_FAST = 1.02  # a setting this close to the fastest wins if it needs less memory
_AS_LEAN = 1.005  # where nothing fits, a setting this close to the leanest wins if it is faster
_LENGTH_STEP = 256  # an advised dataset.max_length is a multiple of this
_FALLBACK_SHARE = 0.7  # a fallback should need at most this share of the previous setting's activation memory
# What compiling saves on an H100 for each token, layer and unit of a layer's widths, as benchmarks.trace estimates it.
# It saves nothing on what Liger has fused already.
_COMPILE_SAVES_SECONDS = 4e-11
_COMPILE_SECONDS = 60  # a guess


@dataclass(frozen=True)
class Plan:
    execution: Execution
    need: float
    """A rank is estimated to need this many bytes at its peak."""
    fits: bool
    """A plan fits only if it also leaves room for the estimate's error."""
    warnings: tuple[str, ...] = ()


def make_plan(job: Job, device: Device, batches: BatchSettings, steps: int) -> Plan:
    """Plan a job without its weights. If nothing fits, the plan has the settings that need the least memory."""
    return _Planner(job, device, batches, steps).plan()


def longest_that_fits(job: Job, device: Device, batches: BatchSettings) -> int | None:
    """Return the largest round `dataset.max_length` below the longest sample with which the job would fit, if any."""
    return _Planner(job, device, batches, steps=1).longest_that_fits()


def usable_memory(device: Device) -> float:
    return _USABLE[device.type] * device.memory


def fullest_load(budget: int, longest: int, cp: int) -> RankLoad:
    """Return the fullest micro-batch that a run could meet, with every token supervised."""
    whole = max(budget, longest)
    tokens = ceil_div(whole, cp)
    return RankLoad(micro_batches=2, tokens=tokens, targets=tokens, keys=max(gather_limit(tokens), whole), sent=0)


class _Planner:
    def __init__(self, job: Job, device: Device, batches: BatchSettings, steps: int) -> None:
        config, data = job.config, job.data
        model, topology = job.shape, config.topology
        self._given, self._topology, self._device, self._steps = job.execution, topology, device, steps
        self._layout, self._can_recompute = job.execution.layout, ModelTraits(model).can_recompute
        self._architecture = Architecture(model.config)
        self._footprint = Footprint(job, device.type)
        self._largest_budget = self._architecture.largest_budget(data.longest)
        self._longest_sample = data.longest
        self._group_size = data.inspected.group_size
        batcher = job.batcher(model, data.pad_id)
        longest = data.longest if isinstance(data.train, Stream) else longest_unit(data.train)
        longest = max(longest, batcher.collator.padded_length(longest))
        self._survey = BudgetSurvey(batcher, sample_steps(data.inspected, batches, steps), longest)
        lengths = data.inspected.lengths.astype(float)
        attention = _ATTENTION_SLOWER * batcher.costs.per_key * (lengths @ lengths) / (2 * lengths.sum())
        # The model's own attention is always recomputed.
        self._recomputes_attention = config.given.train.recompute_attention if self._footprint.plans_attention else True
        self._attention_share = attention / (1 + attention)
        # Expert parallelism and quantized experts read the routing on the host, which breaks a layer's graph.
        self._is_one_graph = topology.ep == 1 and not any(map(is_quantized, ModelTraits(model).experts.values()))
        self.activations = functools.cache(self._activations)
        self.memory = functools.cache(self._memory)

    def plan(self) -> Plan:
        options = self.options()
        fitting = [option for option in options if self.fits(option)]
        fallbacks = [self.fastest(fitting or self.leanest(options))]
        while cheaper := self.cheaper(fallbacks[-1], options):
            fallbacks.append(self.fastest(cheaper))
        chosen = fallbacks[0]
        execution = replace(self._given, memory=chosen, cheaper=tuple(fallbacks[1:]))
        if COMPILE in execution.auto_keys:
            execution = replace(execution, compile=self.repays_compiling(chosen))
        loses_sharing = self._survey.repetition(chosen.max_tokens) > KEEPS_SHARING
        warnings = (self._lost_sharing(chosen.max_tokens),) if loses_sharing else ()
        return Plan(execution, max(self.memory(chosen), self._footprint.start_up()), bool(fitting), warnings)

    def longest_that_fits(self) -> int | None:
        if self._layout is Layout.packed or self._footprint.start_up() > self._device.memory:
            return None
        leanest = min(self.options(), key=self.memory)
        is_chosen = MAX_TOKENS in self._given.auto_keys

        def is_too_long(length: int) -> bool:
            unit = length * self._group_size
            load = fullest_load(unit if is_chosen else leanest.max_tokens, unit, self._topology.cp)
            return sum(self._footprint.memory(load, leanest).values()) > usable_memory(self._device)

        lengths = range(_LENGTH_STEP, self._longest_sample, _LENGTH_STEP)
        fitting = bisect.bisect_left(lengths, True, key=is_too_long)
        return lengths[fitting - 1] if fitting else None

    def options(self) -> list[MemorySettings]:
        given, auto_keys = self._given.memory, self._given.auto_keys
        budgets = [given.max_tokens]
        if MAX_TOKENS in auto_keys:
            budgets = sorted({min(budget, self._largest_budget or budget) for budget in self._survey.budgets()})
        offloading = [False, True] if OFFLOAD in auto_keys and self._device.type == "cuda" else [given.offload]
        tiling = [False, True] if TILING in auto_keys else [given.tiled]
        options = []
        for tiled, offload, own, size in itertools.product(tiling, offloading, self._recomputing(), budgets):
            # Offloading and tiling cost more time than recomputing does, so they are not tried with part of the layers.
            is_partial = own.recomputed_layers != given.recomputed_layers
            is_worth_trying = not is_partial and (own.activation_checkpointing or not offload)
            if is_worth_trying or (tiled, offload) == (given.tiled, given.offload):
                options.append(replace(own, max_tokens=size, offload=offload, tiled=tiled))
        return options

    def _recomputing(self) -> list[MemorySettings]:
        """Return the given settings with each choice of what to recompute: nothing, some layers, or all of them."""
        given, auto_keys = self._given.memory, self._given.auto_keys
        if CHECKPOINTING not in auto_keys or not self._can_recompute:
            return [given]
        layers = self._architecture.sizes.layers
        counts = [*range(ceil_div(layers, _LAYER_COUNTS), layers, ceil_div(layers, _LAYER_COUNTS)), None]
        keeping = [False, True] if self._recomputes_attention is None else [not self._recomputes_attention]
        return [given] + [
            replace(given, activation_checkpointing=True, recomputed_layers=count, keeps_attention=keeps)
            for count, keeps in itertools.product(counts, keeping)
        ]

    def _memory(self, option: MemorySettings) -> float:
        return sum(self._footprint.memory(self._load(option), option).values())

    def _activations(self, option: MemorySettings) -> float:
        load = self._load(option)
        return sum(self._footprint.activations.on_device(load.tokens, load.targets, load.keys, option).values())

    def fits(self, option: MemorySettings) -> bool:
        return self.memory(option) <= usable_memory(self._device) and self._footprint.start_up() <= self._device.memory

    def leanest(self, options: Sequence[MemorySettings]) -> list[MemorySettings]:
        least = min(map(self.memory, options))
        return [option for option in options if self.memory(option) <= _AS_LEAN * least]

    def cheaper(self, than: MemorySettings, options: Sequence[MemorySettings]) -> list[MemorySettings]:
        """Return the options that need much less activation memory than `than` or, if there are none, any less."""
        now = self.activations(than)
        less = [option for option in options if self.activations(option) < now]
        return [option for option in less if self.activations(option) <= _FALLBACK_SHARE * now] or less

    def fastest(self, options: Sequence[MemorySettings]) -> MemorySettings:
        """Return the fastest option, preferring those whose budget keeps samples with a shared prefix together."""
        options = [o for o in options if self._survey.repetition(o.max_tokens) <= KEEPS_SHARING] or options
        options = [o for o in options if not (o.tiled or o.offload)] or options  # only where memory asks for them
        least = min(map(self._time, options))
        as_fast = [option for option in options if self._time(option) <= _AS_FAST * least]
        # Recomputing has a known cost, while a pass's overhead is a guess. So it must win by more than the margin.
        least_recomputed = min(map(self._recomputed, as_fast))
        as_fast = [option for option in as_fast if self._recomputed(option) == least_recomputed]
        at_full_speed = [option for option in as_fast if option.max_tokens >= self._survey.full_speed_budget]
        return min(at_full_speed, key=self.activations) if at_full_speed else max(as_fast, key=lambda o: o.max_tokens)

    def repays_compiling(self, option: MemorySettings) -> bool:
        """Tell whether compiling saves more time than it takes. On a CPU the gain is within the noise, so it is off."""
        sizes = self._architecture.sizes
        step_tokens = self._survey.use(option.max_tokens).tokens / len(self._survey.steps)
        rank_tokens = self._steps * step_tokens / self._topology.world_size
        routes = self._footprint.routes
        unfused = 0 if routes.norm == "liger" else sizes.hidden + sizes.queries + sizes.keys
        unfused += 0 if routes.activation == "liger" and not sizes.experts else sizes.inner
        saved = _COMPILE_SAVES_SECONDS * sizes.layers * unfused
        is_one_graph = self._is_one_graph and not option.tiled
        return self._device.type == "cuda" and is_one_graph and rank_tokens * saved > _COMPILE_SECONDS

    def _lost_sharing(self, budget: int) -> str:
        survey = self._survey
        better = survey.sharing_budget()
        text = (
            f"With collator.max_tokens={budget}, samples that share a prefix fall in different micro-batches, so "
            f"{survey.repetition(budget):.1f} times the distinct tokens are computed. "
        )
        if self._largest_budget is not None:
            return text + "This model's RoPE allows no larger budget."
        if MAX_TOKENS in self._given.auto_keys:
            return (
                text + f"collator.max_tokens={better} would avoid that, but needs more memory or a higher parallel.cp."
            )
        collator = "collator=thd " if self._layout is Layout.packed else ""
        return text + f"To avoid that, add {collator}collator.max_tokens={better}, or null to let Spanloom choose."

    def _load(self, option: MemorySettings) -> RankLoad:
        return fullest_load(option.max_tokens, self._survey.longest, self._topology.cp)

    def _recomputed(self, option: MemorySettings) -> float:
        """Return the share of a forward pass's time that the backward pass spends again."""
        layers = option.recomputed_share(self._architecture.sizes.layers)
        return layers * (1 - self._attention_share if option.keeps_attention else 1)

    def _time(self, option: MemorySettings) -> float:
        """Estimate one rank's time for the surveyed steps, in units of the time that one token takes."""
        use, overhead = self._survey.use(option.max_tokens), _PASS_TOKENS[self._device.type]
        if self._topology.sharded:
            overhead *= _SHARDED_PASSES
        work = use.tokens / self._topology.world_size * (1 + _RECOMPUTING * self._recomputed(option))
        work *= (_TILED if option.tiled else 1) * (_OFFLOADED if option.offload else 1)
        return work + use.passes * overhead
