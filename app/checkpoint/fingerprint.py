"""What a run is made of, in a form that tells a later start, or another node, what differs."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from app.config import EvaluationConfig, LoraConfig
from app.config.monitor import Monitor, metric_name
from app.config.resolved import ResolvedConfig
from app.config.sources import DataSources
from app.data.corpus import Corpus
from app.data.dataset import Data
from app.data.store.key import NOT_IN_KEY, software, users_code
from app.data.stream import Stream
from app.digests import file_digests
from app.model.loading import saved_config
from app.model.saved_adapter import adapter_file

Facts = dict[str, Any]

TEMPLATE_DATE, MONITOR = "dataset.template_date", "evaluation.monitor"
_INCIDENTAL = {"transformers_version", "_name_or_path", "_commit_hash"}
# The first release had none of these, so a checkpoint without one is from a run that had this value.
_LATER_KEYS: Facts = {
    "objective._target_": None,
    "optimizer._target_": None,
    "optimizer.name": "adamw",
    "model.quantize": None,
    "model.freeze": [],
    "lora.experts": False,
}


class Digest(StrEnum):
    """The facts that are known only by a checksum. The values are keys in checkpoint.json, so they never change."""

    weights = "the model's weights"
    vocabulary = "the tokenizer's vocabulary"
    trained_tokens = "the tokens that lora.train_tokens trains"
    data_files = "the contents of the data set's files"
    chat_template = "the chat template"
    tokenizer = "the tokenizer's rules"
    adapter = "the adapter of lora.start_from"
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
    """What the tokens came from, to say why they differ."""
    software: str
    held_out: str
    tuning: Facts
    """What may change in the middle of a run."""
    shards: Sequence[str] = ()
    """The files of a stream."""

    def model_changes(self, old: "RunFingerprint") -> list[str]:
        model = _LATER_KEYS | old.model
        model.setdefault(Digest.adapter, None)
        if model[Digest.weights] == _digest([]):  # the first release found no files under `transformers_weights`
            del model[Digest.weights]
        architecture = dict.fromkeys(self.architecture) | old.architecture
        return changes(model, self.model) + [f"model.config.{c}" for c in changes(architecture, self.architecture)]

    def base_changes(self, weights: list[Path], tokenizer: PreTrainedTokenizerBase) -> list[str]:
        """In what these differ from those that the run started from."""
        now = _base_facts(weights, tokenizer) | {Digest.chat_template: _digest(tokenizer.chat_template)}
        before = {name: value for name, value in (self.model | self.sources).items() if value != _digest([])}
        return changes({name: before[name] for name in now if name in before}, now)

    def source_changes(self, old: "RunFingerprint") -> list[str]:
        before, now = {Digest.users_code.value: None} | old.sources, self.sources
        if self.shards:  # a stream's files are compared one by one, whichever revision names them
            before, now = _without_revisions(before), _without_revisions(now)
        return changes(before, now)

    def tuning_changes(self, old: "RunFingerprint") -> list[str]:
        return changes(_monitoring(EvaluationConfig()) | old.tuning, self.tuning)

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
    config: ResolvedConfig, tokenizer: PreTrainedTokenizerBase, data: Data, weights: list[Path], rows: tuple[int, ...]
) -> RunFingerprint:
    """`rows` are the tokens whose embeddings train beside an adapter."""
    base, lora = config.model.base, config.model.lora or LoraConfig()
    model = {
        **_base_facts(weights, tokenizer),
        Digest.adapter: lora.start_from and _digest(file_digests([adapter_file(lora.start_from)])),
        Digest.trained_tokens: _digest(rows),
        "model.random_init": base.random_init,
        "objective.name": config.objective.name,
        "objective._target_": _without_folder(config.objective._target_),
        "optimizer._target_": _without_folder(config.optimizer._target_),
        "optimizer.name": config.optimizer.name,
        "model.quantize": base.quantize,
        "model.freeze": sorted(base.freeze),
        "lora.experts": lora.experts,
        "lora.rank": lora.rank,
        "lora.alpha": lora.alpha,
        "lora.targets": lora.targets and sorted(lora.targets),
    }
    tuning = _flat("optimizer", asdict(config.optimizer)) | _flat("objective", asdict(config.objective))
    tuning |= {"train.precision": config.model.precision, "lora.dropout": lora.dropout}
    tuning |= _monitoring(config.evaluation)
    architecture = saved_config(base) | base.config

    sources = _source_facts(config.data, tokenizer, data.train)
    if data.template_date is not None:
        sources[TEMPLATE_DATE] = data.template_date
    if isinstance(data.train, Stream):  # whose tokens are not known, so that their causes stand for them
        tokens = _digest({name: value for name, value in sources.items() if name != "dataset.eval_sets"})
        shards = [f"{source.name} {shard.id}".strip() for source in data.train.sources for shard in source.shards]
    else:
        tokens, shards = data.train.digest, []
    return RunFingerprint(
        model=_plain(model),
        architecture=_plain({key: value for key, value in architecture.items() if key not in _INCIDENTAL}),
        tokens=tokens,
        sources=_plain(sources),
        software=software(),
        held_out=_digest([corpus.digest for corpus in data.held_out.values()]),
        tuning=_plain({key: value for key, value in tuning.items() if key not in _LATER_KEYS}),
        shards=shards,
    )


def _base_facts(weights: list[Path], tokenizer: PreTrainedTokenizerBase) -> Facts:
    vocabulary = sorted(tokenizer.get_vocab().items())
    return {Digest.weights: _digest(file_digests(weights)), Digest.vocabulary: _digest(vocabulary)}


def _source_facts(sources: DataSources, tokenizer: PreTrainedTokenizerBase, train: Corpus | Stream) -> Facts:
    """A stream's checkpoints hold the digest of these in this order. So a new fact is left out unless it is used."""
    facts: Facts = {}
    left_out = {*NOT_IN_KEY, "template_date", "transform", "_target_"}  # the last two count by their code
    if isinstance(train, Stream):
        left_out.add("skip_bad_records")  # a resumed stream may need it, to get past what stopped it
    else:
        facts[Digest.data_files] = _digest([part.fingerprint for part in train.parts])
    facts[Digest.chat_template] = _digest(tokenizer.chat_template)
    facts[Digest.tokenizer] = _digest([tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map])

    def kept(settings: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in settings.items() if key not in left_out}

    facts |= _flat("dataset", kept(asdict(sources.common)))
    if isinstance(train, Stream):
        facts["dataset.blend"] = {name: kept(entry) for name, entry in sources.common.blend.items()}
    configs = [source.config for source in sources.train]
    if any(code := [users_code(config) for config in configs]):
        names = [[_without_folder(config.transform), _without_folder(config._target_)] for config in configs]
        facts[Digest.users_code] = _digest([code, names])
    return facts


def _monitoring(evaluation: EvaluationConfig) -> Facts:
    """What decides whether two evaluations' monitored values are comparable."""
    monitor = Monitor.of(evaluation)
    name = monitor.key.removeprefix("eval_").partition("/")[0]
    generated = name in ("stop_rate", *map(metric_name, evaluation.metrics))
    settings = [evaluation.pattern, evaluation.records, evaluation.max_new_tokens] if generated else []
    return {MONITOR: [monitor.key, "max" if monitor.maximized else "min", *settings]}


def _without_folder(spec: str | None) -> str | None:
    return spec and Path(spec).name


def changes(old: Facts, new: Facts) -> list[str]:
    """Among the facts of `old`: an earlier release may have kept fewer."""
    return [
        name if " " in name else f"{name} (was {json.dumps(value):.60}, is {json.dumps(new.get(name)):.60})"
        for name, value in old.items()
        if new.get(name) != value
    ]


def _flat(prefix: str, value: Any) -> Facts:
    if not isinstance(value, dict) or prefix.endswith(("blend", "template_kwargs", "eval_sets")):
        return {prefix: value}
    return {name: item for key in value for name, item in _flat(f"{prefix}.{key}", value[key]).items()}


def _plain(facts: Facts) -> Facts:
    """As they come back from a checkpoint."""
    return json.loads(json.dumps(facts, default=str))


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:32]
