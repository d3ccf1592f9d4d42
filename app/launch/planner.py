"""Chooses the micro-batch budget, checkpointing, tiling, offloading and compiling, where the config leaves them null.

Each combination gets an estimated memory and time. The fastest that fits is taken, and cheaper ones are lined up in
case the estimate was too low. Nothing is timed, so a resumed run chooses the same.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from app.arithmetic import ceil_div
from app.batching.attention_plan import gather_limit
from app.batching.batcher import Batcher
from app.batching.budgets import KEEPS_SHARING, BudgetSurvey, longest_unit, sample_steps
from app.config import Layout
from app.config.batches import BatchSettings
from app.config.execution import CHECKPOINTING, COMPILE, MAX_TOKENS, OFFLOAD, TILING, Execution, MemorySettings
from app.data.stream import Stream
from app.launch.devices import Device
from app.launch.footprint import Footprint, RankLoad
from app.messages import UserError, first_line
from app.model.build import model_shape
from app.model.costs import estimate_costs
from app.model.experts.function import is_quantized
from app.model.traits import Architecture, ModelTraits
from app.training.job import Job

# The share of a device's memory that an estimate may fill. The rest is for its error and for fragmentation.
_USABLE = {"cpu": 0.75, "cuda": 0.9}
# A pass's fixed cost (reading the weights, adding to the gradients, launching kernels) in tokens' worth of time.
_PASS_TOKENS = {"cpu": 64, "cuda": 1024}
_SHARDED_PASSES = 4  # times as much, since each gathers the weights and scatters the gradients
_RECOMPUTING = 1 / 3  # one more forward pass, beside a forward and a backward one
_ATTENTION_SLOWER = 2  # than the other products, for the same arithmetic
_LAYER_COUNTS = 14  # the most numbers of recomputed layers that are tried
_TILED, _OFFLOADED = 1.15, 1.1  # guesses: the MLP's forward pass once more, and two copies of each layer's input
_AS_FAST = 1.02  # a setting this close to the fastest wins if it needs less memory
_AS_LEAN = 1.005  # where nothing fits, a setting this close to the leanest wins if it is faster
_FALLBACK_SHARE = 0.7  # of the memory for activations that the setting before it took
# What compiling saves on an H100 for each token, layer and unit of a layer's widths, as benchmarks.trace estimates it.
# It saves nothing on what Liger has fused already.
_COMPILE_SAVES_SECONDS = 4e-11
_COMPILE_SECONDS = 60  # a guess


@dataclass(frozen=True)
class Plan:
    execution: Execution
    need: float | None = None
    """The estimated bytes at a rank's peak. None if the model could not be estimated."""
    fits: bool = True
    """With room for the estimate's error."""
    warnings: tuple[str, ...] = ()


def make_plan(job: Job, device: Device, batches: BatchSettings, steps: int) -> Plan:
    """Needs no weights. Where nothing fits, it has the settings that need the least memory."""
    try:
        return _Planner(job, device, batches, steps).plan()
    except UserError:
        raise
    except Exception as error:  # an estimate is not worth a run, and a new family may upset it in any way
        plain, problem = job.config.execution, f"{type(error).__name__}: {first_line(error)}"
        if MAX_TOKENS in plain.open_keys:
            budget = max(plain.memory.max_tokens, job.data.longest)
            plain = replace(plain, memory=replace(plain.memory, max_tokens=budget))
        chosen = " ".join(plain.overrides()) or "the given settings"
        return Plan(plain, warnings=(f"Could not estimate this model's memory ({problem}). Going on with {chosen}.",))


def usable_memory(device: Device) -> float:
    return _USABLE[device.type] * device.memory


def fullest_load(budget: int, longest: int, cp: int) -> RankLoad:
    """The fullest micro-batch that a run could meet, with every token supervised."""
    whole = max(budget, longest)
    tokens = ceil_div(whole, cp)
    return RankLoad(micro_batches=2, tokens=tokens, targets=tokens, keys=max(gather_limit(tokens), whole), sent=0)


class _Planner:
    def __init__(self, job: Job, device: Device, batches: BatchSettings, steps: int) -> None:
        config, data = job.config, job.data
        model, topology = model_shape(config.model, job.tokens), config.topology
        self._given, self._topology, self._device, self._steps = config.execution, topology, device, steps
        self._layout, self._can_recompute = config.collator.layout, ModelTraits(model).can_recompute
        self._architecture = Architecture(model.config)
        self._footprint = Footprint(model, config, device.type)
        self._largest_budget = self._architecture.largest_budget(data.longest)
        costs = estimate_costs(model.config)
        batcher = Batcher(config.collator, data.pad_id, topology.dp, topology.cp, costs)
        longest = data.longest if isinstance(data.train, Stream) else longest_unit(data.train)
        longest = max(longest, batcher.collator.padded_length(longest))
        self._survey = BudgetSurvey(batcher, sample_steps(data.inspected, batches, steps), longest)
        lengths = data.inspected.lengths.astype(float)
        attention = _ATTENTION_SLOWER * costs.per_key * (lengths @ lengths) / (2 * lengths.sum())
        # The model's own attention is always recomputed.
        self._recomputes_attention = config.given.train.recompute_attention if self._footprint.plans_attention else True
        self._attention_share = attention / (1 + attention)
        # These read the routing on the host, which breaks a layer's graph.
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
        if COMPILE in execution.open_keys:
            execution = replace(execution, compile=self.repays_compiling(chosen))
        loses_sharing = self._survey.repetition(chosen.max_tokens) > KEEPS_SHARING
        warnings = (self._lost_sharing(chosen.max_tokens),) if loses_sharing else ()
        return Plan(execution, max(self.memory(chosen), self._footprint.start_up()), bool(fitting), warnings)

    def options(self) -> list[MemorySettings]:
        given, open_keys = self._given.memory, self._given.open_keys
        budgets = [given.max_tokens]
        if MAX_TOKENS in open_keys:
            budgets = sorted({min(budget, self._largest_budget or budget) for budget in self._survey.budgets()})
        offloading = [False, True] if OFFLOAD in open_keys and self._device.type == "cuda" else [given.offload]
        tiling = [False, True] if TILING in open_keys else [given.tiled]
        combinations = itertools.product(tiling, offloading, self._recomputing(), budgets)
        options = (
            replace(own, max_tokens=size, offload=offload, tiled=tiled) for tiled, offload, own, size in combinations
        )
        # Offloading and tiling cost more time than recomputing does, so they are not tried with part of the layers.
        return [
            option
            for option in options
            if (option.tiled, option.offload) == (given.tiled, given.offload)
            or (
                option.recomputed_layers == given.recomputed_layers
                and (option.activation_checkpointing or not option.offload)
            )
        ]

    def _recomputing(self) -> list[MemorySettings]:
        """Return the given settings with each choice of what to recompute: nothing, some layers, or all of them."""
        given, open_keys = self._given.memory, self._given.open_keys
        if CHECKPOINTING not in open_keys or not self._can_recompute:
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
        """Those that need much less memory or, failing that, any less."""
        now = self.activations(than)
        less = [option for option in options if self.activations(option) < now]
        return [option for option in less if self.activations(option) <= _FALLBACK_SHARE * now] or less

    def fastest(self, options: Sequence[MemorySettings]) -> MemorySettings:
        """Of those that keep the sharing, if any does."""
        options = [o for o in options if self._survey.repetition(o.max_tokens) <= KEEPS_SHARING] or options
        options = [o for o in options if not (o.tiled or o.offload)] or options  # only where memory asks for them
        least = min(map(self._time, options))
        as_fast = [option for option in options if self._time(option) <= _AS_FAST * least]
        # Recomputing is a certain cost, where that of a pass is a guess. So it must win by more than the margin.
        least_recomputed = min(map(self._recomputed, as_fast))
        as_fast = [option for option in as_fast if self._recomputed(option) == least_recomputed]
        roomy = [option for option in as_fast if option.max_tokens >= self._survey.roomy]
        return min(roomy, key=self.activations) if roomy else max(as_fast, key=lambda option: option.max_tokens)

    def repays_compiling(self, option: MemorySettings) -> bool:
        """On a CPU the gain is within the noise."""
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
        if MAX_TOKENS in self._given.open_keys:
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
        """In tokens' worth, on one rank."""
        use, overhead = self._survey.use(option.max_tokens), _PASS_TOKENS[self._device.type]
        if self._topology.sharded:
            overhead *= _SHARDED_PASSES
        work = use.tokens / self._topology.world_size * (1 + _RECOMPUTING * self._recomputed(option))
        work *= (_TILED if option.tiled else 1) * (_OFFLOADED if option.offload else 1)
        return work + use.passes * overhead
