"""What a run is made of, in a form that tells a later start, or another machine, what differs."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from app.config import Config
from app.data.dataset import Data
from app.data.prepare import NOT_IN_KEY, software
from app.digests import file_digests
from app.model.loading import saved_config

Facts = dict[str, Any]

_INCIDENTAL = {"transformers_version", "_name_or_path", "_commit_hash"}


class Digest(StrEnum):
    """The facts that are known only by a checksum. The values are keys in checkpoint.json, so they never change."""

    weights = "the model's weights"
    vocabulary = "the tokenizer's vocabulary"
    trained_tokens = "the tokens that lora.train_tokens trains"
    data_files = "the contents of the data set's files"
    chat_template = "the chat template"
    tokenizer = "the tokenizer's rules"


@dataclass(frozen=True)
class RunFingerprint:
    """Contents count, and paths do not: a run may move, with its model and data, to another machine.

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

    @classmethod
    def of(
        cls, config: Config, tokenizer: PreTrainedTokenizerBase, data: Data, weights: list[Path], rows: tuple[int, ...]
    ) -> "RunFingerprint":
        """`rows` are the tokens whose embeddings train beside an adapter."""
        lora, architecture = config.lora, saved_config(config.model) | config.model.config
        model = {
            Digest.weights: _digest(file_digests(weights)),
            Digest.vocabulary: _digest(sorted(tokenizer.get_vocab().items())),
            Digest.trained_tokens: _digest(rows),
            "model.random_init": config.model.random_init,
            "objective.name": config.objective.name,
            "lora.rank": lora.rank,
            "lora.alpha": lora.rank and (lora.alpha or 2 * lora.rank),
            "lora.targets": lora.targets and sorted(lora.targets),
        }
        sources: Facts = {
            Digest.data_files: _digest([part.fingerprint for part in data.train.parts]),
            Digest.chat_template: _digest(tokenizer.chat_template),
            Digest.tokenizer: _digest([tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map]),
        }
        sources |= _flat("dataset", {k: v for k, v in asdict(config.dataset).items() if k not in NOT_IN_KEY})
        tokens, shards = data.train.digest, []
        if data.stream is not None:  # whose tokens are not known, and which may need to skip what it meets
            del sources["dataset.skip_bad_records"], sources[Digest.data_files]
            sources["dataset.blend"] = {
                name: {key: value for key, value in entry.items() if key not in (*NOT_IN_KEY, "skip_bad_records")}
                for name, entry in config.dataset.blend.items()
            }
            tokens = _digest({name: value for name, value in sources.items() if name != "dataset.eval_sets"})
            shards = [f"{lane.name} {shard.id}".strip() for lane in data.stream.lanes for shard in lane.shards]
        tuning = _flat("optimizer", asdict(config.optimizer)) | _flat("objective", asdict(config.objective))
        tuning |= {"train.precision": config.train.precision, "lora.dropout": lora.dropout}
        return cls(
            model=_plain(model),
            architecture=_plain({key: value for key, value in architecture.items() if key not in _INCIDENTAL}),
            tokens=tokens,
            sources=_plain(sources),
            software=software(),
            held_out=_digest([corpus.digest for corpus in data.held_out.values()]),
            tuning=_plain(tuning),
            shards=shards,
        )

    def model_changes(self, old: "RunFingerprint") -> list[str]:
        before = dict.fromkeys(self.architecture) | old.architecture
        return changes(old.model, self.model) + [f"model.config.{c}" for c in changes(before, self.architecture)]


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
