"""A reward model or a classifier is transformers' `...ForSequenceClassification`, whose head gives each label a score.

That class scores the last token that is not its config's pad token, so the choice of that token is part of the head.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from app.config.adapters import adapter_settings
from app.messages import UserError, first_line
from app.model.traits import SCORE_HEAD, Architecture, ModelTraits

SCORE_WEIGHT = f"{SCORE_HEAD}.weight"
AS_SCORER = "To use it as it is, add objective=reward or objective=classify."
HEAD_RECORD = "spanloom_head.json"
"""peft's files have no place for an adapter's labels and pad token, so this file beside them has those."""


@dataclass(frozen=True)
class ScoreHead:
    labels: tuple[str, ...]
    pad_id: int | None
    is_new: bool
    """This is true if the base's files have no head for these labels."""

    def settings(self) -> dict[str, Any]:
        """Return what config.json says of the head."""
        return {
            "id2label": dict(enumerate(self.labels)),
            "label2id": {label: at for at, label in enumerate(self.labels)},
            "pad_token_id": self.pad_id,
        }

    def applied_to(self, config: PreTrainedConfig) -> PreTrainedConfig:
        config.architectures = [transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)].__name__]
        config.id2label, config.label2id = (self.settings()[key] for key in ("id2label", "label2id"))
        return config

    def record(self, adapter: Path) -> None:
        content = json.dumps({"version": 1} | self.settings(), indent=1)
        (adapter / HEAD_RECORD).write_text(content, encoding="utf-8")


def require_scorer_class(config: PreTrainedConfig, name: str) -> None:
    if type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise UserError(
            f"transformers has no sequence-classification class for {config.model_type} models such as {name}, so "
            "nothing could load the result. Choose a family that has one, such as Qwen3, Llama or, for images, Qwen3.5 "
            "or Gemma 3."
        )


def require_linear_head(model: PreTrainedModel, name: str) -> None:
    if type(getattr(model, SCORE_HEAD, None)) is not nn.Linear:
        raise UserError(
            f"{name} becomes a {type(model).__name__}, whose head is not one linear layer on the last token. Choose a "
            "causal language model, such as Qwen3 or Llama."
        )


def stored_labels(config: PreTrainedConfig) -> tuple[str, ...] | None:
    """Return the labels of a base that is a classifier already."""
    return _labels(config.id2label) if Architecture(config).is_scorer else None


def adapter_labels(folder: str, rows: int) -> tuple[str, ...]:
    """Return the labels of an adapter whose head has this many rows. Another trainer's adapter does not name them."""
    return _labels(_adapter_record(folder).get("id2label") or {at: f"LABEL_{at}" for at in range(rows)})


def is_scoring_adapter(folder: str | None) -> bool:
    return folder is not None and adapter_settings(folder).get("task_type") == "SEQ_CLS"


def _adapter_record(folder: str) -> dict[str, Any]:
    path = Path(folder).expanduser() / HEAD_RECORD
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise UserError(f"Could not read {path}: {first_line(error)}") from None


def _labels(id2label: dict[Any, Any]) -> tuple[str, ...]:
    """transformers calls an unnamed class LABEL_0 and so on. Its name here is its number, as data has it."""
    by_id = sorted((int(at), str(label)) for at, label in id2label.items())
    return tuple(str(at) if label == f"LABEL_{at}" else label for at, label in by_id)


def scoring_pad_id(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, template: str) -> int | None:
    """Return the config's pad token or, if it has none, one that no text ends with.

    Without a pad token transformers scores a text's very last token, and with such a one it still does.
    """
    rows = Architecture(config).vocabulary
    own = getattr(config.get_text_config(), "pad_token_id", None)
    if isinstance(own, int) and 0 <= own < min(rows, len(tokenizer)):
        return own
    spare = {
        at: token.content
        for at, token in tokenizer.added_tokens_decoder.items()
        if token.special and at < rows and at != tokenizer.eos_token_id and token.content not in template
    }

    def unsuitability(at: int) -> tuple[bool, ...]:
        return at != tokenizer.pad_token_id, "pad" not in spare[at].lower(), at == tokenizer.bos_token_id

    return min(spare, key=unsuitability, default=tokenizer.eos_token_id)


def drawn_head(model: PreTrainedModel, seed: int) -> Tensor:
    """Draw a new head's weight, the same in any layout. It is small, so that the first scores are all near zero."""
    labels, hidden = ModelTraits(model).head.weight.shape
    return torch.randn(labels, hidden, generator=torch.Generator().manual_seed(seed)) / hidden
