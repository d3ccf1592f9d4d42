"""A fingerprint records what a run is made of, so that a later start or another node can tell what differs."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from app import migrations
from app.config import Config, EvaluationConfig, LoraConfig, ModelConfig
from app.config.monitor import Monitor
from app.config.resolved import ResolvedConfig
from app.config.schema import revision_setting
from app.config.scores import metric_name
from app.config.sources import DataSources
from app.data.corpus import Corpus
from app.data.dataset import Data
from app.data.store.key import NOT_IN_KEY, software, users_code
from app.data.stream import Stream
from app.files import file_digests
from app.messages import UserError, first_line
from app.model.adapters.saved import adapter_file
from app.model.description import ModelDescription
from app.model.score_head import ScoreHead
from app.model.weights.loading import saved_config
from app.model.weights.stored import weight_files

Facts = dict[str, Any]

TEMPLATE_DATE, MONITOR = "dataset.template_date", "evaluation.monitor"
_READS_IMAGES = "whether the records have images"
_LABELS, _SCORE_HEAD = "objective.labels", "the score head's pad token or origin"
BASE_RECORD = "spanloom_base.json"
_INCIDENTAL = {"transformers_version", "_name_or_path", "_commit_hash"}


class Digest(StrEnum):
    """These facts are known only by a checksum. The values are keys in checkpoint.json, so they never change."""

    weights = "the model's weights"
    vocabulary = "the tokenizer's vocabulary"
    trained_tokens = "the tokens that lora.train_tokens trains"
    data_files = "the contents of the data set's files"
    chat_template = "the chat template"
    tokenizer = "the tokenizer's rules"
    adapter = "the adapter of lora.start_from"
    frozen_models = "the weights of the objective's frozen models"
    frozen_settings = "the configs or the quantization of the objective's frozen models"
    fields = "the columns that the objective reads"
    images = "the images of the stream's first records"
    users_code = "the code of dataset.transform or dataset._target_"


@dataclass(frozen=True)
class RunFingerprint:
    """Contents count, and paths do not: a run may move, with its model and data, to another cluster.

    In `Facts`, a name with a space stands for a digest, and any other is a key of the config.
    """

    model: Facts
    architecture: Facts
    tokens: str
    sources: Facts
    """These facts say what the tokens came from, to explain why they differ."""
    software: str
    held_out: str
    tuning: Facts
    """These settings may change in the middle of a run."""
    shards: Sequence[str] = ()
    """These are the files of a streamed data set."""

    @property
    def reads_images(self) -> bool:
        return self.model.get(_READS_IMAGES, False)

    @property
    def score_head(self) -> ScoreHead | None:
        return ScoreHead(tuple(self.model[_LABELS]), *self.model[_SCORE_HEAD]) if _SCORE_HEAD in self.model else None

    def as_begun(self, config: Config) -> Config:
        """Return the config with any settings that an earlier release's run had without naming them."""
        return migrations.as_begun(config, self.model | self.sources | self.tuning)

    def model_changes(self, old: "RunFingerprint") -> list[str]:
        return changes(migrations.model_facts(old.model), self.model) + _config_changes(
            old.architecture, self.architecture
        )

    def base_changes(self, base: ModelConfig, adapter: str | None, tokenizer: PreTrainedTokenizerBase) -> list[str]:
        """Return how the given base, start adapter and tokenizer differ from those that the run started from."""
        now = _base_facts(weight_files(base), adapter, tokenizer)
        now[Digest.chat_template] = _digest(tokenizer.chat_template)
        before = migrations.model_facts(self.model) | self.sources
        before = {name: before[name] for name in now if name in before}
        return changes(before, now) + _config_changes(self.architecture, _architecture(base))

    def record_base(self, adapter: Path) -> None:
        """Write into an exported adapter's folder which base it was trained on."""
        record = {"version": 1, "weights": self.model[Digest.weights], "config": self.architecture}
        (adapter / BASE_RECORD).write_text(json.dumps(record, indent=1), encoding="utf-8")

    def require_base_of(self, adapter: str, base: ModelConfig) -> None:
        """Refuse another base than the adapter's record names. What `model.config` changes is meant to differ."""
        path = Path(adapter).expanduser() / BASE_RECORD
        if not path.exists():  # it is another trainer's adapter, or an earlier release's
            return
        try:
            record = json.loads(path.read_bytes())
            weights, config = record["weights"], dict(record["config"]) | _plain(base.config)
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"Could not read {path}: {first_line(error)}") from None
        different = [] if weights in (self.model[Digest.weights], _digest([])) else ["its weights"]
        if different := different + _config_changes(config, self.architecture):
            raise UserError(
                f"{base.name_or_path} is not the base that the adapter in {adapter} was trained on. What differs: "
                f"{'; '.join(different)}. Set model.name_or_path to that base, and lora.start_from to the adapter. To "
                f"use the adapter on this base all the same, delete its {BASE_RECORD}."
            )

    def source_changes(self, old: "RunFingerprint") -> list[str]:
        before, now = migrations.source_facts(old.sources), self.sources
        if self.shards:  # a stream's files are compared one by one, whichever revision names them
            before, now = _without_revisions(before), _without_revisions(now)
        return changes(before, now)

    def tuning_changes(self, old: "RunFingerprint") -> list[str]:
        return changes(migrations.tuning_facts(old.tuning, self.tuning), self.tuning)

    def has_same_tokens(self, old: "RunFingerprint") -> bool:
        if self.shards and old.shards:
            return not [change for change in self.source_changes(old) if not change.startswith("dataset.eval_sets")]
        return self.tokens == old.tokens


def _without_revisions(facts: Facts) -> Facts:
    blend = {
        name: {key: value for key, value in entry.items() if key != "revision"}
        for name, entry in facts.get("dataset.blend", {}).items()
    }
    return facts | {"dataset.revision": None, "dataset.blend": blend}


def fingerprint_run(
    config: ResolvedConfig,
    trained: ModelDescription,
    frozen: Mapping[str, ModelDescription],
    objective_settings: Facts,
    monitor: Monitor,
    tokenizer: PreTrainedTokenizerBase,
    data: Data,
    rows: tuple[int, ...],
) -> RunFingerprint:
    """`frozen` has the objective's frozen models. The embeddings in `rows` train beside an adapter."""
    base, lora = trained.source, config.model.lora or LoraConfig()
    model = {
        **_base_facts(weight_files(base), lora.start_from, tokenizer),
        Digest.trained_tokens: _digest(rows),
        "model.random_init": base.random_init,
        "objective.name": config.objective.name,
        "objective._target_": _without_folder(config.objective._target_),
        "optimizer._target_": _without_folder(config.optimizer._target_),
        "optimizer.name": config.optimizer.name,
        "model.quantize": base.quantize,
        "model.freeze": sorted(base.freeze),
        "model.special_tokens": sorted(base.special_tokens),
        "model.train_vision": base.train_vision,
        _READS_IMAGES: trained.reads_images,
        "lora.experts": lora.experts,
        "lora.rank": lora.rank,
        "lora.alpha": lora.alpha,
        "lora.targets": lora.targets and sorted(lora.targets),
    }
    own = LoraConfig() if lora.start_from else lora  # a continued adapter brings these, and no release recorded them
    model |= {"lora.use_rslora": own.use_rslora, "lora.use_dora": own.use_dora}
    model["lora.modules_to_save"] = sorted(own.modules_to_save)
    if frozen:
        others = [other.source for other in frozen.values()]
        model[Digest.frozen_models] = _digest([file_digests(weight_files(other)) for other in others])
        model[Digest.frozen_settings] = _digest([(_architecture(other), other.quantize) for other in others])
    if (head := trained.score_head) is not None:
        model |= {_LABELS: head.labels, _SCORE_HEAD: [head.pad_id, head.is_new]}
    given = config.objective
    objective = {"name": given.name, "balance_weight": given.balance_weight} | given.options | objective_settings
    for key in (*frozen, *map(revision_setting, frozen)):  # these say only where a frozen model is
        objective.pop(key, None)
    optimizer = {key: value for key, value in asdict(config.optimizer).items() if f"optimizer.{key}" not in model}
    tuning = _flat("optimizer", optimizer) | _flat("objective", objective)
    tuning |= {"train.precision": config.model.precision, "lora.dropout": lora.dropout or 0.0}
    tuning |= _monitoring(config.evaluation, monitor)

    sources = _source_facts(config.data, tokenizer, data.train)
    if data.template_date is not None:
        sources[TEMPLATE_DATE] = data.template_date
    if isinstance(data.train, Stream):  # a stream's tokens are not known yet, so their sources stand for them
        tokens = _digest({name: value for name, value in sources.items() if name != "dataset.eval_sets"})
        shards = [f"{source.name} {shard.id}".strip() for source in data.train.sources for shard in source.shards]
    else:
        tokens, shards = data.train.digest, []
    return RunFingerprint(
        model=_plain(model),
        architecture=_architecture(base),
        tokens=tokens,
        sources=_plain(sources),
        software=software(),
        held_out=_digest([corpus.digest for corpus in data.held_out.values()]),
        tuning=_plain(tuning),
        shards=shards,
    )


def fingerprint_base(base: ModelConfig, adapter: str | None, tokenizer: PreTrainedTokenizerBase) -> RunFingerprint:
    """Return the fingerprint of a model alone, for a command that has no training data."""
    return RunFingerprint(_base_facts(weight_files(base), adapter, tokenizer), _architecture(base), "", {}, "", "", {})


def _base_facts(weights: list[Path], adapter: str | None, tokenizer: PreTrainedTokenizerBase) -> Facts:
    return {
        Digest.weights: _digest(file_digests(weights)),
        Digest.vocabulary: _digest(sorted(tokenizer.get_vocab().items())),
        Digest.adapter: adapter and _digest(file_digests([adapter_file(adapter)])),
    }


def _architecture(base: ModelConfig) -> Facts:
    return _plain({key: value for key, value in (saved_config(base) | base.config).items() if key not in _INCIDENTAL})


def _config_changes(old: Facts, new: Facts) -> list[str]:
    return [f"model.config.{change}" for change in changes(dict.fromkeys(new) | old, new)]


def _source_facts(sources: DataSources, tokenizer: PreTrainedTokenizerBase, train: Corpus | Stream) -> Facts:
    """A stream's checkpoints hold a digest of these facts in this order, so a new fact is left out unless used."""
    facts: Facts = {}
    left_out = {*NOT_IN_KEY, "template_date", "transform", "_target_"}  # the last two count by their code
    if not sources.common.image_options:
        left_out.add("image_options")
    left_out |= {key for key in ("system", "prompt_template") if not any(getattr(s.config, key) for s in sources.train)}
    if isinstance(train, Stream):
        if train.images_digest:
            facts[Digest.images] = train.images_digest
        left_out.add("skip_bad_records")  # a resumed stream may need it, to get past what stopped it
    else:
        facts[Digest.data_files] = _digest([part.fingerprint for part in train.parts])
    facts[Digest.chat_template] = _digest(tokenizer.chat_template)
    facts[Digest.tokenizer] = _digest([tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map])

    def kept(settings: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in settings.items() if key not in left_out}

    facts |= _flat("dataset", kept(asdict(sources.common)))
    if sources.common.columns.label is None:
        del facts["dataset.columns.label"]
    if isinstance(train, Stream):
        facts["dataset.blend"] = {name: kept(entry) for name, entry in sources.common.blend.items()}
    if train.spec.fields:
        facts[Digest.fields] = _digest(train.spec.fields)
    configs = [source.config for source in sources.train]
    if any(code := [users_code(config) for config in configs]):
        names = [[_without_folder(config.transform), _without_folder(config._target_)] for config in configs]
        facts[Digest.users_code] = _digest([code, names])
    return facts


def _monitoring(evaluation: EvaluationConfig, monitor: Monitor) -> Facts:
    """Return the settings that decide whether two evaluations' monitored values are comparable."""
    name = monitor.key.removeprefix("eval_").partition("/")[0]
    generated = monitor.generated or name in ("stop_rate", *map(metric_name, evaluation.metrics))
    settings = [evaluation.pattern, evaluation.records, evaluation.max_new_tokens] if generated else []
    return {MONITOR: [monitor.key, "max" if monitor.maximized else "min", *settings]}


def _without_folder(spec: str | None) -> str | None:
    return spec and Path(spec).name


def changes(old: Facts, new: Facts) -> list[str]:
    """Describe what has changed. Only the facts in `old` count, since an earlier release may have kept fewer."""
    return [
        name if " " in name else f"{name} (was {json.dumps(value):.60}, is {json.dumps(new.get(name)):.60})"
        for name, value in old.items()
        if new.get(name) != value
    ]


def _flat(prefix: str, value: Any) -> Facts:
    if not isinstance(value, dict) or prefix.endswith(("blend", "template_kwargs", "image_options", "eval_sets")):
        return {prefix: value}
    return {name: item for key in value for name, item in _flat(f"{prefix}.{key}", value[key]).items()}


def _plain(facts: Facts) -> Facts:
    """Return the facts as they would be read back from a checkpoint's JSON."""
    return json.loads(json.dumps(facts, default=str))


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:32]
