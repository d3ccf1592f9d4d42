"""This module counts the arithmetic of a run's training, evaluations and other passes, for the estimate of its time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from app.arithmetic import ceil_div
from app.batching.costs import Costs
from app.batching.sampler import Step
from app.config.schedule import Interval
from app.data.corpus import Corpus
from app.model.traits import Architecture, ModelTraits
from app.planning.footprint import Footprint, RankLoad
from app.training.job import Job, Setup

_SAMPLES_SURVEYED = 256
# An update reads a weight, its gradient and two moments, and writes three of them. Clipping reads the gradient again.
_UPDATE_BYTES = 32


@dataclass(frozen=True)
class Work:
    """One rank does this work."""

    flops: float
    layer_calls: float
    """A forward pass calls each layer once, and a backward pass counts as two calls."""
    moved: float = 0
    """The optimizer and generation, which are bound by memory, read and write this many bytes."""
    sent: float = 0
    """The rank sends this many bytes to others."""


@dataclass(frozen=True)
class Volume:
    """A volume is an amount of data, as it counts for a forward pass of any model."""

    tokens: float
    keys: float
    """The tokens attend to this many keys in all."""
    targets: float
    image_values: float

    @classmethod
    def of(cls, corpus: Corpus, samples: Sequence[int]) -> "Volume":
        lengths = corpus.lengths[list(samples)].astype(float)
        surveyed = samples[:_SAMPLES_SURVEYED] if corpus.has_images else ()
        values = sum(image.ref.values for index in surveyed for image in corpus.images(index))
        targets = float(corpus.supervised[list(samples)].sum())
        return cls(lengths.sum(), lengths @ (lengths + 1) / 2, targets, values * len(samples) / max(len(surveyed), 1))

    def __add__(self, other: "Volume") -> "Volume":
        return Volume(*(own + more for own, more in zip(vars(self).values(), vars(other).values(), strict=True)))

    def __mul__(self, times: float) -> "Volume":
        return Volume(*(own * times for own in vars(self).values()))

    def computed(self, share: float) -> "Volume":
        """Return what is left once shared prefixes are computed only once, and any padding is added."""
        return replace(self, tokens=share * self.tokens, keys=share * self.keys)


_NOTHING = Volume(0, 0, 0, 0)


class Arithmetic:
    """These are the FLOPs of a forward pass of one model. Only the experts that a token is routed to count."""

    def __init__(self, setup: Setup) -> None:
        model = setup.shape
        self.sizes = sizes = Architecture(model.config).sizes
        self._tower = ModelTraits(model).tower_sizes
        self._costs = Costs.of(sizes)
        self._token = 2 * sizes.hidden * sizes.vocabulary / self._costs.per_target
        self.active_parameters = self._token / 2 + sizes.hidden * sizes.vocabulary

    def matrices(self, volume: Volume) -> float:
        return self._token * volume.tokens

    def attention(self, volume: Volume) -> float:
        return self._token * self._costs.per_key * volume.keys

    def head(self, volume: Volume) -> float:
        return self._token * self._costs.per_target * volume.targets

    def images(self, volume: Volume, with_backward: bool = False) -> float:
        if (tower := self._tower) is None:
            return 0
        passes = 3 if with_backward and tower.trains else 1
        return passes * 2 * tower.parameters * volume.image_values / tower.patch_values

    def forward(self, volume: Volume) -> float:
        return self.matrices(volume) + self.attention(volume) + self.head(volume) + self.images(volume)


class RunWork:
    """The run's first steps, which the dry run has laid out as `loads`, stand for all of its steps and `tokens`."""

    def __init__(
        self, job: Job, footprint: Footprint, first: Sequence[Step], loads: Sequence[RankLoad], steps: int, tokens: int
    ) -> None:
        self._job, self._footprint, self._loads, self._steps = job, footprint, loads, steps
        self._ranks = job.config.topology.world_size
        self.model = Arithmetic(job)
        self.routes = footprint.routes
        surveyed = sum((Volume.of(step.corpus, step.samples) for step in first), _NOTHING)
        per_step = len(loads) // len(first)  # a step waits for its fullest rank
        fullest = [max(load.all_tokens for load in loads[at : at + per_step]) for at in range(0, len(loads), per_step)]
        self._computed_share = sum(fullest) * self._ranks / surveyed.tokens
        self._pass_tokens = fmean(load.all_tokens / load.micro_batches for load in loads)
        self._epochs = ceil_div(tokens, int(job.data.inspected.lengths.sum()))
        self._trained = surveyed * (tokens / surveyed.tokens)
        self._held_out = sum((Volume.of(own, range(len(own.lengths))) for own in job.data.held_out.values()), _NOTHING)

    @property
    def evaluations(self) -> int:
        """A run evaluates before step 1, and after each interval."""
        interval = Interval.of(self._job.config.given.train.eval_every)
        return 1 + (interval.count(self._steps, self._epochs) if interval else 1) if self._job.data.held_out else 0

    def by_use(self, to_the_limit: bool = False) -> dict[str, list[Work]]:
        """Generated answers are as long as the expected ones or, with `to_the_limit`, as long as they may be."""
        job, model = self._job, self.model
        held_out = self._held_out * self.evaluations
        both = self._trained + held_out
        frozen = map(Arithmetic, job.frozen_setups().values())
        uses = {
            "training": self._training(),
            "recomputation": self._recomputation(),
            "the objective's frozen models": [self._forward(own, both) for own in frozen],
            "the objective's own samples": [self._forward(model, both * job.objective.extra_passes)],
            "the reference pass, unless it is cached": self._reference(),
            f"{self.evaluations:,} evaluations": [self._forward(model, held_out)],
            "generated answers": self._generation(to_the_limit),
        }
        return {use: works for use, works in uses.items() if any(work.flops for work in works)}

    def _reference(self) -> list[Work]:
        """The reference scores each record once, and the objective's own samples of every step."""
        objective = self._job.objective
        if not objective.uses_reference:
            return []
        first_epoch = self._trained * min(self._job.data.inspected.lengths.sum() / self._trained.tokens, 1)
        own_samples = (self._trained + self._held_out) * objective.extra_passes
        return [self._forward(self.model, first_epoch + self._held_out + own_samples)]

    def _on_a_rank(self, volume: Volume) -> tuple[Volume, float]:
        """Return a rank's part of the volume, and the number of passes that it takes."""
        own = volume.computed(self._computed_share) * (1 / self._ranks)
        return own, own.tokens / self._pass_tokens

    def _forward(self, model: Arithmetic, volume: Volume) -> Work:
        own, passes = self._on_a_rank(volume)
        return Work(model.forward(own), passes * model.sizes.layers)

    def _training(self) -> list[Work]:
        model, footprint, job = self.model, self._footprint, self._job
        own, passes = self._on_a_rank(self._trained)
        # The backward pass takes as much as the forward for the inputs, and as much again for the weights that train.
        flops = (2 + footprint.trained / footprint.total) * (model.matrices(own) + model.head(own))
        flops += 3 * model.attention(own) + model.images(own, with_backward=True)
        recomputed = job.execution.memory.recomputed_share(model.sizes.layers)
        sent = self._steps * fmean(sum(footprint.traffic(load, recomputed).values()) for load in self._loads)
        updated = self._steps * _UPDATE_BYTES * footprint.trained / job.config.topology.shards
        return [Work(flops, 3 * passes * model.sizes.layers), Work(0, 0, updated, sent)]

    def _recomputation(self) -> list[Work]:
        model, memory = self.model, self._job.execution.memory
        own, passes = self._on_a_rank(self._trained)
        share = memory.recomputed_share(model.sizes.layers)
        flops = model.matrices(own) + (0 if memory.keeps_attention else model.attention(own))
        return [Work(share * flops, share * passes * model.sizes.layers)]

    def _generation(self, to_the_limit: bool) -> list[Work]:
        """A batch goes on until its longest has ended."""
        job, model = self._job, self.model
        exchanges = [exchange for own in job.prompts.values() for exchange in own.exchanges]
        if not exchanges:
            return []
        settings = job.config.evaluation
        expected = [len(own.answer) for own in exchanges]
        limit = settings.max_new_tokens or max(expected) * 5 // 4 + 16
        lengths = [limit if to_the_limit else min(length + 1, limit) for length in expected]
        longest = [max(lengths[at : at + settings.batch_size]) for at in range(0, len(lengths), settings.batch_size)]
        turns = self.evaluations * ceil_div(len(longest), self._ranks)
        rows = min(settings.batch_size, len(exchanges))
        prompt = fmean(len(own.prompt) for own in exchanges)
        new_tokens = turns * fmean(longest)
        prompts = Volume(prompt, prompt * prompt / 2, 1, 0) * (turns * rows)
        answers = Volume(1, prompt, 1, 0) * (new_tokens * rows)
        weights = self._footprint.total * (2 if job.config.model.bf16 else 4)
        return [
            Work(model.forward(prompts), turns * model.sizes.layers),
            Work(model.forward(answers), new_tokens * model.sizes.layers, new_tokens * weights),
        ]
