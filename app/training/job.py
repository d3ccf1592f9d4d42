"""This module defines what a launcher hands to its ranks, and the temporary files through which they talk."""

import itertools
import signal
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from app.batching.batcher import Batcher
from app.batching.costs import Costs
from app.batching.images import ImageAttention
from app.checkpoint.fingerprint import RunFingerprint
from app.checkpoint.resume import StartState
from app.config import CollatorConfig, Config, Layout, Mode, ModelConfig, ObjectiveConfig, RoutesConfig, Side
from app.config.execution import Execution, MemorySettings
from app.config.monitor import Monitor
from app.config.resolved import ModelSpec, ResolvedConfig
from app.config.schema import revision_setting
from app.data.dataset import Data
from app.data.images.image import ImageRef
from app.data.images.processor import ImageProcessor
from app.files import published_file
from app.generation.prompts import EvalPrompts
from app.model.build import model_shape
from app.model.description import ModelDescription
from app.model.forward import ForwardOptions
from app.model.kernels.candidates import Candidates
from app.model.traits import Architecture, ModelTraits
from app.model.vision.embedding import image_rules
from app.model.vocabulary import NewTokens
from app.objectives import Objective, build_objective

JOB_FILE, FAILURE_FILE, STOP_FILE = "job.pickle", "failure.txt", "stop.txt"
_SAMPLES_SURVEYED = 256
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@dataclass(frozen=True)
class Setup:
    """A setup decides how a model is built and run. A process has one model description and one objective."""

    config: ResolvedConfig
    model: ModelDescription
    objective: Objective
    execution: Execution
    """The execution starts as the user's settings. The planner and the start-up check replace it with their choices."""
    tokens: NewTokens = field(default_factory=NewTokens)
    frozen_models: Mapping[str, ModelDescription] = field(default_factory=dict)
    processor: ImageProcessor | None = None
    """The run has a processor if its data has images."""

    @staticmethod
    def of(config: ResolvedConfig) -> "Setup":
        base, objective = config.model.base, build_objective(config.objective)
        frozen = {}
        for name, given in objective.frozen_models.items():
            settings = ModelConfig(given) if isinstance(given, str) else given
            frozen[name] = ModelDescription(replace(settings, trust_remote_code=base.trust_remote_code))
        execution = Execution.given(config.given, objective.bidirectional)
        return Setup(config, ModelDescription(base), objective, execution, frozen_models=frozen)

    def frozen_setups(self) -> dict[str, "Setup"]:
        """A frozen model runs on the trained model's micro-batches, so it has the same layout and no fallback."""
        memory = MemorySettings(self.execution.memory.max_tokens, activation_checkpointing=False)
        execution = Execution(memory, compile=False, layout=self.execution.layout, chunked_head=True)
        shared = replace(self.config, routes=RoutesConfig(), objective=ObjectiveConfig())
        setups = {}
        for name, model in self.frozen_models.items():
            spec = ModelSpec(model.given, bf16=shared.model.bf16, frozen=True)
            setups[name] = Setup(
                replace(shared, model=spec), model, self.objective, execution, processor=self.processor
            )
        return setups

    @property
    def shape(self) -> PreTrainedModel:
        return model_shape(self.model, self.config.model, self.tokens)

    @property
    def collator(self) -> CollatorConfig:
        return self.execution.collator(self.config.collator)

    @property
    def has_spans(self) -> bool:
        """Tell whether some tokens attend in both directions, by the objective's choice or as the model's images do."""
        in_images = (
            self.processor is not None and self.model.architecture.image_attention is not ImageAttention.no_layers
        )
        return self.objective.bidirectional or in_images

    @property
    def forward_options(self) -> ForwardOptions:
        """The model's own attention can take only whole, causal samples, one in each row."""
        is_padded = self.execution.layout is Layout.bshd and self.config.topology.cp == 1
        return ForwardOptions(
            planned_attention=not is_padded or self.has_spans,
            chunked_head=self.execution.chunked_head,
            left_padded=self.config.collator.padding_side is Side.left,
            aux_loss=self.config.objective.balance_weight > 0,
        )

    def batcher(self, model: PreTrainedModel, pad_id: int) -> Batcher:
        topology = self.config.topology
        costs = Costs.of(Architecture(model.config).sizes, ModelTraits(model).tower_sizes)
        rules = None if self.processor is None else image_rules(model, self.processor.token_id)
        shift = 0 if ModelTraits(model).is_scorer else 1
        return Batcher(self.collator, pad_id, topology.dp, topology.cp, costs, rules, shift)

    def route_candidates(self, model: PreTrainedModel, device: torch.device) -> Candidates:
        options = self.forward_options
        chunked_head = options.chunked_head and not ModelTraits(model).is_scorer
        return Candidates(model, self.config, device, options.planned_attention, chunked_head)


@dataclass(frozen=True, kw_only=True)
class Job(Setup):
    """A job is a setup with its data. Each node prepares its own."""

    data: Data
    tokenizer: PreTrainedTokenizerBase
    prompts: dict[str, EvalPrompts] = field(default_factory=dict)
    """`evaluation.metrics` generates from these prompts, which are keyed by held-out set."""

    digests: dict[str, list[str]] = field(default_factory=dict)
    """Each held-out record has a digest of its content, by which two runs' records are matched."""
    monitor: Monitor = field(default_factory=Monitor)
    """Early stopping, the best checkpoint and a sweep follow this metric, in the direction that was found for it."""

    def as_config(self, execution: Execution) -> Config:
        """Return what config.yaml shows: the user's settings together with the execution record."""
        config = self.config.as_config(execution)
        settled = self.config.data.common
        source = self.model.source
        dataset = replace(config.dataset, split=settled.split, max_length=settled.max_length)
        dataset = replace(dataset, template_date=self.data.template_date or dataset.template_date)
        config = replace(config, model=replace(config.model, revision=source.revision, tokenizer=source.tokenizer))
        evaluation = config.evaluation
        if self.monitor != Monitor.of(evaluation):
            evaluation = replace(evaluation, mode=Mode.max if self.monitor.maximized else Mode.min)
        return replace(config, dataset=dataset, objective=self._objective_as_run(), evaluation=evaluation)

    def _objective_as_run(self) -> ObjectiveConfig:
        """Record the hub commit of each frozen model for which the objective has a revision setting."""
        given = self.objective.built_from
        commits = {revision_setting(name): model.source.revision for name, model in self.frozen_models.items()}
        return replace(given, options={key: commits.get(key, value) for key, value in given.options.items()})


@dataclass(frozen=True)
class RankPayload:
    job: Job
    fingerprint: RunFingerprint
    """The ranks compare fingerprints to check that all nodes have the same job."""
    start: StartState | None
    """Only rank 0's start state is used. It is None on the other nodes."""


def sample_images(data: Data) -> list[ImageRef]:
    """Return the images of the first few samples of each set that have any, and those of its longest sample."""
    found: list[ImageRef] = []
    for corpus in filter(lambda corpus: corpus.has_images, (data.inspected, *data.held_out.values())):
        samples = map(corpus.sample, itertools.chain([int(corpus.lengths.argmax())], range(len(corpus.lengths))))
        with_images = itertools.islice((sample for sample in samples if sample.images), _SAMPLES_SURVEYED)
        found += [image.ref for sample in with_images for image in sample.images]
    return found


def post(path: Path, text: str) -> None:
    """Write the text to the file, unless another process has written the file first."""
    with suppress(OSError), published_file(path, overwrite=False) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
