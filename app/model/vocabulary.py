"""A chat template's tokens that are new to the model: those that it has no embedding for, or never learnt."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from app.config import LoraConfig
from app.data.chat.probe import probe_exchange
from app.data.chat.template import Renderer, load_template, template_text
from app.data.record import BadRecord
from app.messages import UserError, say
from app.model.saved_adapter import trained_tokens

_MARKER = re.compile(r"<[^<>\s'\"{}]+>")
_BARRED_MARKER = re.compile(r"<([|｜])[^<>\s'\"{}|｜]+\1>")


@dataclass(frozen=True)
class NewTokens:
    added: dict[int, list[int]] = field(default_factory=dict)
    """Each token that the tokenizer was given, with the old tokens from whose mean its embeddings start."""
    template: tuple[int, ...] = ()
    """All of the template's own tokens, the added ones among them."""
    untrained: bool = False
    """Whether the model was trained without them, as a base model was."""

    @classmethod
    def find(
        cls,
        original: PreTrainedTokenizerBase,
        tokenizer: PreTrainedTokenizerBase,
        trained_stops: Collection[int],
        own_stops: Collection[int],
    ) -> "NewTokens":
        """`original` is the tokenizer as the model came with it, and `own_stops` are its generation config's."""
        added, text = {}, template_text(tokenizer.chat_template)
        for token_id in range(len(original), len(tokenizer)):
            # A stop token that starts as the old EOS is likely, from the first step, wherever a text may end.
            ends = token_id in trained_stops and original.eos_token_id is not None
            spelling = original.encode(tokenizer.convert_ids_to_tokens(token_id), add_special_tokens=False)
            added[token_id] = [original.eos_token_id] if ends else spelling or [0]
        spelt = [
            token_id
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.content.strip() and token.content in text
        ]
        untrained = bool(added) or not set(trained_stops) <= {*own_stops, original.eos_token_id}
        return cls(added, tuple(sorted({*added, *spelt, *trained_stops})), untrained)

    def trained_beside(self, lora: LoraConfig | None) -> tuple[int, ...]:
        """The tokens whose embeddings train beside an adapter. Frozen, a base model's would never learn to stop."""
        if lora is None:
            return ()
        wanted = self.untrained if lora.train_tokens is None else lora.train_tokens
        inherited = set() if lora.start_from is None else trained_tokens(lora.start_from)
        return tuple(sorted(inherited.union(self.template if wanted else ())))

    def size(self, embeddings: int) -> int:
        """How many embeddings a model needs that has this many."""
        return max(embeddings, max(self.added, default=0) + 1)

    def grown(self, rows: Tensor) -> Tensor:
        """A tensor that has a row for each old token, with rows for the added ones."""
        if not self.added:
            return rows
        grown = torch.cat([rows, rows.new_zeros(self.size(len(rows)) - len(rows), *rows.shape[1:])])
        for token_id, like in self.added.items():
            grown[token_id] = grown[like].float().mean(dim=0)
        return grown


def add_tokens(tokenizer: PreTrainedTokenizerBase, wanted: Sequence[str] | None, template: str | None) -> None:
    """Give the tokenizer `model.add_tokens` or, where that is unset, what `dataset.chat_template` lacks."""
    if wanted is None:
        wanted = _template_markers(tokenizer, load_template(template)) if template else []
    known = tokenizer.get_added_vocab()
    if missing := [token for token in dict.fromkeys(wanted) if token not in known]:
        tokenizer.add_tokens(missing, special_tokens=True)
        say(f"New tokens, whose embeddings will be trained: {' '.join(missing)}")


def _template_markers(tokenizer: PreTrainedTokenizerBase, template: str | dict[str, str]) -> list[str]:
    """Nothing if an answer ends on a token that the tokenizer has. Some templates mean their markers as text."""
    source = template.get("default", "") if isinstance(template, dict) else template
    try:
        rendered, ending = probe_exchange(Renderer(tokenizer, template=source))
    except (BadRecord, UserError):  # whatever is wrong with the template is reported at the first record
        return []
    if not _MARKER.search(ending) or any(token.strip() and token in ending for token in tokenizer.get_added_vocab()):
        return []
    return [match[0] for match in (*_MARKER.finditer(rendered), *_BARRED_MARKER.finditer(template_text(template)))]
