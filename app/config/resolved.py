"""The launcher resolves a run's settings once, and nothing changes them. What is chosen later is in `Execution`."""

from dataclasses import dataclass, replace

from app.config.batches import BatchSettings, RunLength
from app.config.execution import Execution
from app.config.schedule import epoch_count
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
    """These settings alone decide which model is built."""

    base: ModelConfig
    lora: LoraConfig | None = None
    """Full fine-tuning has no LoRA settings."""
    bf16: bool = False
    seed: int = 0
    frozen: bool = False
    """No parameter trains in a frozen model, such as one that is only evaluated."""

    @classmethod
    def of(cls, config: Config, bf16: bool) -> "ModelSpec":
        lora = config.lora
        adapter = None
        if lora.rank is not None:
            adapter = replace(lora, alpha=lora.alpha or 2 * lora.rank, dropout=lora.dropout or 0.0)
        return cls(config.model, adapter, bf16, config.train.seed)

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
    kernels: bool | None
    routes: RoutesConfig
    objective: ObjectiveConfig
    optimizer: OptimizerConfig
    checkpoint: CheckpointConfig
    export: ExportConfig
    evaluation: EvaluationConfig
    given: Config
    """The config is also kept as the user wrote it, for saving and reporting."""

    def as_config(self, execution: Execution) -> Config:
        """Return the user's settings, with the resolved or chosen value of each one that was left to Spanloom."""
        given = self.given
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
        model = given.model if execution.chunked_head else replace(given.model, head=Head.stock)
        collator = execution.collator(given.collator)
        checkpoint = replace(given.checkpoint, keep=given.checkpoint.kept, keep_best=bool(given.checkpoint.keep_best))
        return replace(
            given, model=model, collator=collator, parallel=parallel, train=train, routes=routes, checkpoint=checkpoint
        )


def resolve(
    config: Config, hardware: Hardware | None = None, sources: DataSources | None = None, trains: bool = True
) -> ResolvedConfig:
    """Resolve a config. By default the hardware is one node without GPUs, and the sources are the config's own."""
    hardware, train = hardware or Hardware(), config.train
    return ResolvedConfig(
        model=replace(ModelSpec.of(config, _uses_bf16(train.precision, hardware, train.dry_run)), frozen=not trains),
        data=sources or DataSources.of(config.dataset),
        batches=BatchSettings.of(config),
        length=RunLength(epoch_count(train.epochs), train.max_steps),
        collator=config.collator,
        topology=resolve_topology(config.parallel, hardware, train.dry_run),
        kernels=train.kernels,
        routes=config.routes,
        objective=config.objective,
        optimizer=config.optimizer,
        checkpoint=config.checkpoint,
        export=config.export,
        evaluation=config.evaluation,
        given=config,
    )


def _uses_bf16(precision: Precision, hardware: Hardware, dry_run: bool) -> bool:
    if precision is Precision.bf16 and hardware.gpus and not hardware.bf16 and not dry_run:
        raise UserError("This GPU is older than Ampere, and has no bf16. Add train.precision=fp32.")
    return hardware.bf16 if precision is Precision.auto else precision is Precision.bf16
