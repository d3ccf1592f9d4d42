"""Chooses `collator.max_tokens`, `train.activation_checkpointing` and `train.compile` where they are null.

Each pair of a budget and a checkpointing setting gets an estimated memory and time. The fastest that fits is taken,
and cheaper ones are lined up in case the estimate was too low. Nothing is timed, so a resumed run chooses the same.
"""

from collections.abc import Sequence

from transformers import PreTrainedModel

from app.batching.attention_plan import gather_limit
from app.batching.batch import bshd_width
from app.batching.batcher import Batcher
from app.batching.budgets import KEEPS_SHARING, BudgetSurvey, longest_unit, sample_steps
from app.batching.sampler import BatchSettings
from app.config import Config, Layout
from app.config.execution import Execution, MemorySettings
from app.data.dataset import Data
from app.launch.devices import Device
from app.launch.footprint import Footprint, RankLoad
from app.messages import say, warn
from app.model.costs import ModelSizes, estimate_costs
from app.model.layers import can_recompute
from app.model.support import largest_budget

# The share of a device's memory that an estimate may fill. The rest is for its error and for fragmentation.
_USABLE = {"cpu": 0.75, "cuda": 0.9}
# A pass's fixed cost (reading the weights, adding to the gradients, launching kernels) in tokens' worth of time.
_PASS_TOKENS = {"cpu": 64, "cuda": 1024}
_SHARDED_PASSES = 4  # times as much, since each gathers the weights and scatters the gradients
_RECOMPUTED = 4 / 3  # one more forward pass, beside a forward and a backward one
_AS_FAST = 1.02  # a setting this close to the fastest wins if it needs less memory
_FALLBACK_SHARE = 0.7  # of the memory for activations that the setting before it took
# What compiling saves on an H100 for each token, layer and unit of a layer's widths, as benchmarks.trace estimates it.
_COMPILE_SAVES_SECONDS = 4e-11
_COMPILE_SECONDS = 60  # a guess


def plan_execution(
    config: Config, data: Data, model: PreTrainedModel, device: Device, batches: BatchSettings, steps: int
) -> Execution:
    """`model` may be on the meta device. Says what was chosen, and warns if the budget loses the sharing."""
    planner = _Planner(config, data, model, device, batches, steps)
    options = planner.options()
    fitting = [option for option in options if planner.fits(option)]
    ladder = [planner.fastest(fitting) if fitting else min(options, key=planner.activations)]
    while cheaper := planner.cheaper(ladder[-1], options):
        ladder.append(planner.fastest(cheaper))
    compiles = config.train.compile
    execution = Execution(
        ladder[0],
        compile=planner.repays_compiling(ladder[0]) if compiles is None else compiles,
        cheaper=tuple(ladder[1:]),
        compile_is_optional=compiles is None,
    )
    planner.report(execution)
    return execution


class _Planner:
    def __init__(
        self, config: Config, data: Data, model: PreTrainedModel, device: Device, batches: BatchSettings, steps: int
    ) -> None:
        self._config, self._model, self._device, self._steps = config, model, device, steps
        self._dp, self._cp = config.parallel.dp or 1, config.parallel.cp
        self._footprint = Footprint(model, config, device.machines, device.type)
        self._budget_is_fixed = config.collator.max_tokens is not None or config.collator.layout is Layout.packed
        self._largest_budget = largest_budget(model.config, data.longest)
        corpus = data.train
        longest = longest_unit(corpus) if data.stream is None else data.longest
        if config.collator.layout is Layout.bshd:
            longest = max(longest, bshd_width(longest, config.collator, self._cp))
        batcher = Batcher(config.collator, data.pad_id, self._dp, self._cp, estimate_costs(model.config))
        self._survey = BudgetSurvey(batcher, sample_steps(corpus, batches, steps), longest)

    def options(self) -> list[MemorySettings]:
        budgets = [self._config.collator.budget] if self._budget_is_fixed else self._survey.budgets()
        if not self._budget_is_fixed and (most := self._largest_budget) is not None:
            budgets = sorted({min(budget, most) for budget in budgets})
        given = self._config.train.activation_checkpointing
        recomputing = [given] if given is not None else [False, True] if can_recompute(self._model) else [False]
        return [MemorySettings(budget, recompute) for recompute in recomputing for budget in budgets]

    def memory(self, option: MemorySettings) -> float:
        return sum(self._footprint.memory(self._load(option), option.activation_checkpointing).values())

    def activations(self, option: MemorySettings) -> float:
        return self._footprint.activations(self._load(option), option.activation_checkpointing)

    def fits(self, option: MemorySettings) -> bool:
        return self.memory(option) <= _USABLE[self._device.type] * self._device.memory

    def cheaper(self, than: MemorySettings, options: Sequence[MemorySettings]) -> list[MemorySettings]:
        """Those that need much less memory or, failing that, any less."""
        now = self.activations(than)
        less = [option for option in options if self.activations(option) < now]
        return [option for option in less if self.activations(option) <= _FALLBACK_SHARE * now] or less

    def fastest(self, options: Sequence[MemorySettings]) -> MemorySettings:
        """Of those that keep the sharing, if any does."""
        options = [o for o in options if self._survey.repetition(o.max_tokens) <= KEEPS_SHARING] or options
        least = min(map(self._time, options))
        as_fast = [option for option in options if self._time(option) <= _AS_FAST * least]
        roomy = [option for option in as_fast if option.max_tokens >= self._survey.roomy]
        return min(roomy, key=self.activations) if roomy else max(as_fast, key=lambda option: option.max_tokens)

    def repays_compiling(self, option: MemorySettings) -> bool:
        """On a CPU the gain is within the noise."""
        widths = ModelSizes.of(self._model.config)
        step_tokens = self._survey.use(option.max_tokens).tokens / len(self._survey.steps)
        rank_tokens = self._steps * step_tokens / (self._dp * self._cp)
        saved = _COMPILE_SAVES_SECONDS * widths.layers * (widths.hidden + widths.queries + widths.keys + widths.inner)
        return self._device.type == "cuda" and rank_tokens * saved > _COMPILE_SECONDS

    def report(self, execution: Execution) -> None:
        config, option, overrides = self._config, execution.memory, execution.overrides()
        left_open = {
            "collator.max_tokens": not self._budget_is_fixed,
            "train.activation_checkpointing": config.train.activation_checkpointing is None,
            "train.compile": config.train.compile is None,
        }
        need = f"an estimated {self.memory(option) / 2**30:.1f} of {self._device.memory / 2**30:.1f} GiB a rank"
        if chosen := [overrides[key] for key, is_open in left_open.items() if is_open]:
            say(f"Chose {' '.join(chosen)} ({need}).")
        if self.memory(option) > self._device.memory:
            warn(
                f"The run may not fit in memory: it needs {need}. Lower dataset.max_length, or use lora.rank, "
                "parallel.shard or parallel.cp. train.dry_run=true shows what takes the memory."
            )
        if self._survey.repetition(option.max_tokens) > KEEPS_SHARING:
            warn(self._lost_sharing(option.max_tokens))

    def _lost_sharing(self, budget: int) -> str:
        survey = self._survey
        better = survey.sharing_budget()
        text = (
            f"With collator.max_tokens={budget}, samples that share a prefix fall in different micro-batches, so "
            f"{survey.repetition(budget):.1f} times the distinct tokens are computed. "
        )
        if self._largest_budget is not None:
            return text + "This model's RoPE allows no larger budget."
        if not self._budget_is_fixed:
            return (
                text + f"collator.max_tokens={better} would avoid that, but needs more memory or a higher parallel.cp."
            )
        collator = "collator=thd " if self._config.collator.layout is Layout.packed else ""
        return text + f"To avoid that, add {collator}collator.max_tokens={better}, or null to let Spanloom choose."

    def _load(self, option: MemorySettings) -> RankLoad:
        """The fullest micro-batch that the run could meet, with every token supervised."""
        whole = max(option.max_tokens, self._survey.longest)
        tokens = -(-whole // self._cp)
        return RankLoad(micro_batches=2, tokens=tokens, targets=tokens, keys=max(gather_limit(tokens), whole), sent=0)

    def _time(self, option: MemorySettings) -> float:
        """In tokens' worth, on one rank."""
        use, overhead = self._survey.use(option.max_tokens), _PASS_TOKENS[self._device.type]
        if self._footprint.shards > 1:
            overhead *= _SHARDED_PASSES
        work = use.tokens / (self._dp * self._cp) * (_RECOMPUTED if option.activation_checkpointing else 1)
        return work + use.passes * overhead
