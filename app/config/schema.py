"""The typed schema holds every default but the objectives' own.

docs/configuration.md explains each key. Four groups take a `_target_`, which names the user's own code, and `options`,
which are its arguments. Programs may construct these classes by position, so a new field goes at the end.
"""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

CONFIG_VERSION = 1
DEFAULT_BATCH_SIZE = 16
DEFAULT_KEPT_CHECKPOINTS = 2
DEFAULT_ROW_TOKENS = 2048
RECORDS_GENERATED_IN_TRAINING = 128

# Enum members are in lower case because OmegaConf reads a value by its member's name.


class DatasetKind(StrEnum):
    chat = "chat"
    prompt_completion = "prompt_completion"
    alpaca = "alpaca"
    preference = "preference"
    text = "text"
    indexed = "indexed"
    feedback = "feedback"
    labelled = "labelled"


class TokenType(StrEnum):
    uint16 = "uint16"
    uint32 = "uint32"


class Overlong(StrEnum):
    drop = "drop"
    truncate = "truncate"
    truncate_left = "truncate_left"
    error = "error"
    split = "split"  # type: ignore[assignment]


class Rendering(StrEnum):
    per_answer = "per_answer"
    single = "single"


class Layout(StrEnum):
    bshd = "bshd"
    thd = "thd"
    packed = "packed"


class Side(StrEnum):
    right = "right"
    left = "left"


class Precision(StrEnum):
    auto = "auto"
    fp32 = "fp32"
    bf16 = "bf16"


class Head(StrEnum):
    chunked = "chunked"
    stock = "stock"


class Schedule(StrEnum):
    cosine = "cosine"
    linear = "linear"
    constant = "constant"
    wsd = "wsd"


class Objective(StrEnum):
    sft = "sft"
    dpo = "dpo"
    prefix_lm = "prefix_lm"
    semi_causal = "semi_causal"
    distill = "distill"
    kto = "kto"
    simpo = "simpo"
    orpo = "orpo"
    ipo = "ipo"
    reward = "reward"
    classify = "classify"


class ExportType(StrEnum):
    fp32 = "fp32"
    bf16 = "bf16"
    fp16 = "fp16"
    base = "base"


class Quantize(StrEnum):
    nf4 = "nf4"


class TrainVision(StrEnum):
    none = "none"
    projector = "projector"
    all = "all"


class Optimizer(StrEnum):
    adamw = "adamw"
    adamw8bit = "adamw8bit"
    muon = "muon"


class Logger(StrEnum):
    local = "local"
    wandb = "wandb"
    tensorboard = "tensorboard"
    mlflow = "mlflow"


class Mode(StrEnum):
    min = "min"
    max = "max"


class Keep(StrEnum):
    all = "all"
    best = "best"
    pairs = "pairs"


class WandbMode(StrEnum):
    online = "online"
    offline = "offline"


@dataclass
class ModelConfig:
    name_or_path: str = "???"
    revision: str | None = None
    tokenizer: str | None = None
    trust_remote_code: bool = False
    random_init: bool = False
    config: dict[str, Any] = field(default_factory=dict)
    head: Head | None = None
    add_tokens: list[str] | None = None
    quantize: Quantize | None = None
    freeze: list[str] = field(default_factory=list)
    special_tokens: list[str] = field(default_factory=list)
    train_vision: TrainVision = TrainVision.none


@dataclass
class LoraConfig:
    rank: int | None = None
    alpha: float | None = None
    dropout: float | None = None
    targets: list[str] | None = None
    train_tokens: bool | None = None
    merge: bool = True
    experts: bool = False
    start_from: str | None = None
    use_rslora: bool = False
    use_dora: bool = False
    modules_to_save: list[str] = field(default_factory=list)


@dataclass
class Columns:
    """Each setting gives the user's name for a field of a record. With None, the usual names are tried."""

    messages: str | None = None
    tools: str | None = None
    system: str | None = None
    prompt: str | None = None
    completion: str | None = None
    instruction: str | None = None
    input: str | None = None
    output: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    text: str | None = None
    input_ids: str | None = None
    labels: str | None = None
    weight: Any = None
    """This names the column that weighs a record, or is false for none."""
    label: str | None = None


@dataclass
class TrainOn:
    prompts: bool = False
    reasoning: bool = True
    tool_calls: bool = True
    history: bool = True


@dataclass
class Markers:
    """Each pair of strings opens and closes an inline block or, in tokenized conversations, an assistant's turn."""

    assistant: list[str] | None = None
    reasoning: list[str] = field(default_factory=lambda: ["<think>", "</think>"])
    tool_call: list[str] = field(default_factory=lambda: ["<tool_call>", "</tool_call>"])
    tool_response: list[str] = field(default_factory=lambda: ["<tool_response>", "</tool_response>"])


@dataclass
class AlpacaWording:
    with_input: str = "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n"
    without_input: str = "### Instruction:\n{instruction}\n\n### Response:\n"


@dataclass
class DatasetConfig:
    kind: DatasetKind = DatasetKind.chat
    # Where the records are.
    path: str | None = None
    config_name: str | None = None
    revision: str | None = None
    delimiter: str | None = None
    columns: Columns = field(default_factory=Columns)
    token_type: TokenType | None = None
    streaming: bool = False
    shuffle_buffer: int = 10_000
    skip_missing_shards: bool = False
    # Which of them are used.
    filter: str | None = None
    shuffle_seed: int | None = None
    split: str | None = None
    max_records: int | None = None
    skip_bad_records: bool = False
    eval_split: str | None = None
    eval_path: str | None = None
    blend: dict[str, Any] = field(default_factory=dict)
    eval_sets: dict[str, Any] = field(default_factory=dict)
    # How they become tokens.
    as_chat: bool = False
    alpaca: AlpacaWording = field(default_factory=AlpacaWording)
    chat_template: str | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    rendering: Rendering = Rendering.per_answer
    train_on: TrainOn = field(default_factory=TrainOn)
    markers: Markers = field(default_factory=Markers)
    parse_special_tokens: bool = False
    max_length: int | None = None
    overlong: Overlong = Overlong.drop
    plain_text: bool = False
    concatenate: bool = False
    # The token store.
    cache_dir: str | None = None
    workers: int | None = None
    # The user's own code.
    transform: str | None = None
    _target_: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    # For a chat template that writes the date.
    template_date: str | None = None
    # For records with images.
    image_dir: str | None = None
    image_options: dict[str, Any] = field(default_factory=dict)
    # What is added to each record's prompt.
    system: str | None = None
    prompt_template: str | None = None

    @property
    def length_limit(self) -> int:
        """Return `max_length` or, where no model has settled it, the limit for raw text."""
        return self.max_length or DEFAULT_ROW_TOKENS

    @property
    def split_or_train(self) -> str:
        return self.split or "train"


@dataclass
class CollatorConfig:
    layout: Layout = Layout.thd
    max_tokens: int | None = None
    share_prefixes: bool = True
    padding_side: Side = Side.right
    pad_to_length: int | None = None
    pad_to_multiple: int = 1
    _target_: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    fallback: bool = False

    @property
    def budget(self) -> int:
        """Return `max_tokens` or, if no value has been chosen for it, the default row length of `packed`."""
        return self.max_tokens or DEFAULT_ROW_TOKENS


@dataclass
class ParallelConfig:
    dp: int | None = None
    cp: int = 1
    shard: bool = False
    shard_within_machine: bool = False
    machines: int | None = None
    machine_rank: int | None = None
    address: str | None = None
    timeout: int = 1800
    ep: int = 1


@dataclass
class ObjectiveConfig:
    """An objective's own settings, such as DPO's `beta`, are in `options`. Its constructor has their defaults."""

    name: Objective = Objective.sft
    balance_weight: float = 0.0
    _target_: str | None = None
    options: dict[str, Any] = field(default_factory=dict)


def revision_setting(frozen_model: str) -> str:
    """Return the objective's setting for the hub revision of a frozen model, such as `teacher_revision`."""
    return f"{frozen_model}_revision"


@dataclass
class OptimizerConfig:
    lr: float = 2e-5
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])
    eps: float = 1e-8
    weight_decay: float = 0.0
    max_grad_norm: float | None = 1.0
    schedule: Schedule = Schedule.cosine
    warmup_ratio: float = 0.05
    warmup_steps: int | None = None
    min_lr_ratio: float = 0.0
    _target_: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    name: Optimizer = Optimizer.adamw
    decay_ratio: float = 0.1


@dataclass
class TrainConfig:
    batch_size: int | None = None
    batch_tokens: int | None = None
    row_tokens: int | None = None
    bucket_records: int | None = None
    batch_multiple: int = 1
    epochs: Any = 1
    max_steps: int | None = None
    seed: int = 0
    shuffle: bool = True
    precision: Precision = Precision.auto
    activation_checkpointing: bool | None = None
    compile: bool | None = None
    eval_every: Any = None
    show_answers: int = 1
    dry_run: bool = False
    device_memory: float | None = None
    offload_activations: bool | None = None
    tile_mlp: bool | None = None
    kernels: bool | None = None
    recompute_layers: int | None = None
    recompute_attention: bool | None = None
    price_per_gpu_hour: float | None = None


@dataclass
class RoutesConfig:
    """app/config/execution.py lists each part's routes. None leaves the choice to Spanloom."""

    linear: str | None = None
    adapter: str | None = None
    norm: str | None = None
    activation: str | None = None
    rope: str | None = None
    attention: str | None = None
    scan: str | None = None
    experts: str | None = None
    head: str | None = None
    optimizer: str | None = None
    # The record of what ran. Each start writes it anew.
    used: dict[str, Any] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


@dataclass
class CheckpointConfig:
    every: Any = 500
    keep: int | None = None
    keep_best: bool | None = None
    """With None here or in `keep`, a resumed run keeps what its earlier start kept."""
    background: bool = True

    @property
    def kept(self) -> int:
        return self.keep or DEFAULT_KEPT_CHECKPOINTS


@dataclass
class LoggerConfig:
    name: Logger = Logger.local
    project: str = "spanloom"
    entity: str | None = None
    group: str | None = None
    run_name: str | None = None
    mode: WandbMode | None = None
    uri: str | None = None


@dataclass
class PreviewConfig:
    samples: int = 3
    dump: str | None = None
    html: str | None = None
    record: int | None = None


@dataclass
class PrepareConfig:
    indexed: str | None = None


@dataclass
class ExportConfig:
    dtype: ExportType = ExportType.base
    run: str | None = None
    step: str | None = None


@dataclass
class EvaluationConfig:
    metrics: list[str] = field(default_factory=list)
    pattern: str | None = None
    records: int | None = None
    max_new_tokens: int | None = None
    batch_size: int = 16
    monitor: str = "loss"
    mode: Mode | None = None
    patience: int | None = None


@dataclass
class GenerationConfig:
    samples: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    max_new_tokens: int = 512
    reward: str | None = None
    keep: Keep = Keep.all
    min_reward: float = 0.0
    batch_size: int | None = None
    server: str | None = None
    server_model: str | None = None
    concurrency: int = 16
    timeout: int = 600


@dataclass
class CompareConfig:
    runs: list[str] = field(default_factory=list)


@dataclass
class Config:
    version: int = CONFIG_VERSION
    output_dir: str = "${hydra:runtime.output_dir}"
    model: ModelConfig = field(default_factory=ModelConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    dataset: DatasetConfig = field(default_factory=DatasetConfig)
    collator: CollatorConfig = field(default_factory=CollatorConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    logger: LoggerConfig = field(default_factory=LoggerConfig)
    preview: PreviewConfig = field(default_factory=PreviewConfig)
    prepare: PrepareConfig = field(default_factory=PrepareConfig)
    export: ExportConfig = field(default_factory=ExportConfig)
    evaluation: EvaluationConfig = field(default_factory=EvaluationConfig)
    routes: RoutesConfig = field(default_factory=RoutesConfig)
    generation: GenerationConfig = field(default_factory=GenerationConfig)
    compare: CompareConfig = field(default_factory=CompareConfig)
