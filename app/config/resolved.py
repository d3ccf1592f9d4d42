"""A run's settings with nothing left on auto. The launcher resolves them once, and the ranks only read them."""

from dataclasses import dataclass, replace

from app.config.batches import BatchSettings, RunLength
from app.config.execution import Execution
from app.config.schema import (
    CheckpointConfig,
    CollatorConfig,
    Config,
    EvaluationConfig,
    ExportConfig,
    Head,
    LoraConfig,
    ModelConfig,
    ObjectiveConfig,
    OptimizerConfig,
    Precision,
    RoutesConfig,
)
from app.config.sources import DataSources
from app.config.topology import Hardware, Topology, resolve_topology
from app.messages import UserError


@dataclass(frozen=True)
class ModelSpec:
    """All that decides which model is built."""

    base: ModelConfig
    lora: LoraConfig | None = None
    """None for full fine-tuning."""
    bf16: bool = False
    seed: int = 0
    frozen: bool = False
    """Whether nothing trains, as in a model that is only evaluated."""

    @classmethod
    def of(cls, config: Config, bf16: bool) -> "ModelSpec":
        lora = config.lora
        adapter = None if lora.rank is None else replace(lora, alpha=lora.alpha or 2 * lora.rank)
        base = config.model
        if config.train.kernels is False and base.head is None and config.routes.head is None:
            base = replace(base, head=Head.stock)
        return cls(base, adapter, bf16, config.train.seed)

    @property
    def freezes_weights(self) -> bool:
        return self.frozen or self.lora is not None or bool(self.base.freeze)

    @property
    def precision(self) -> Precision:
        return Precision.bf16 if self.bf16 else Precision.fp32


@dataclass(frozen=True)
class ResolvedConfig:
    """Only the functions that assemble a run take all of this. The rest take the part that they need."""

    model: ModelSpec
    data: DataSources
    batches: BatchSettings
    length: RunLength
    collator: CollatorConfig
    topology: Topology
    execution: Execution
    """The plainest settings at first. The planner's choice replaces them, once the data is tokenized."""
    kernels: bool | None
    routes: RoutesConfig
    objective: ObjectiveConfig
    optimizer: OptimizerConfig
    checkpoint: CheckpointConfig
    export: ExportConfig
    evaluation: EvaluationConfig
    eval_every: int | None
    show_answers: int
    given: Config
    """As the user wrote it. For saving and reporting."""

    def with_execution(self, execution: Execution) -> "ResolvedConfig":
        collator = replace(self.collator, max_tokens=execution.memory.max_tokens)
        return replace(self, execution=execution, collator=collator)

    def as_config(self) -> Config:
        """In the form of config.yaml: the user's settings, with the resolved value of each that was on auto."""
        given, execution = self.given, self.execution
        train = replace(
            given.train,
            precision=self.model.precision,
            activation_checkpointing=execution.memory.activation_checkpointing,
            offload_activations=execution.memory.offload,
            tile_mlp=execution.memory.tiled,
            compile=execution.compile,
            recompute_layers=execution.memory.recomputed_layers,
            recompute_attention=False if execution.memory.keeps_attention else None,
        )
        parallel = replace(given.parallel, dp=self.topology.dp)
        routes = replace(given.routes, used=dict(execution.routes), problems=list(execution.problems))
        return replace(given, collator=self.collator, parallel=parallel, train=train, routes=routes)


def resolve(config: Config, hardware: Hardware | None = None) -> ResolvedConfig:
    """By default for one node without GPUs."""
    hardware, train = hardware or Hardware(), config.train
    return ResolvedConfig(
        model=ModelSpec.of(config, _uses_bf16(train.precision, hardware, train.dry_run)),
        data=DataSources.of(config.dataset),
        batches=BatchSettings.of(config),
        length=RunLength(train.epochs, train.max_steps),
        collator=replace(config.collator, max_tokens=config.collator.budget),
        topology=resolve_topology(config.parallel, hardware, train.dry_run),
        execution=Execution.given(config),
        kernels=train.kernels,
        routes=config.routes,
        objective=config.objective,
        optimizer=config.optimizer,
        checkpoint=config.checkpoint,
        export=config.export,
        evaluation=config.evaluation,
        eval_every=train.eval_every,
        show_answers=train.show_answers,
        given=config,
    )


def _uses_bf16(precision: Precision, hardware: Hardware, dry_run: bool) -> bool:
    if precision is Precision.bf16 and hardware.gpus and not hardware.bf16 and not dry_run:
        raise UserError("This GPU is older than Ampere, and has no bf16. Add train.precision=fp32.")
    return hardware.bf16 if precision is Precision.auto else precision is Precision.bf16
