"""This module handles the tokens, a chat template's or the user's, that the model lacks or never learnt."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import AddedToken, PreTrainedTokenizerBase

from app.config import LoraConfig
from app.data.chat.probe import probe_exchange
from app.data.chat.template import Renderer, load_template, template_text
from app.data.record import BadRecord
from app.data.tokenize.encoder import DATA_TOKENS, is_marker_of
from app.messages import UserError, say, warn
from app.model.adapters.saved import trained_tokens

_MARKER = re.compile(r"<[^<>\s'\"{}]+>")
_BARRED_MARKER = re.compile(r"<([|｜])[^<>\s'\"{}|｜]+\1>")


@dataclass(frozen=True)
class NewTokens:
    added: dict[int, list[int]] = field(default_factory=dict)
    """This maps each added token to the old tokens from whose mean its embeddings start."""
    template: tuple[int, ...] = ()
    """These are all of the template's own tokens, the added ones included."""
    untrained: bool = False
    """This is true if the model was trained without the template's tokens, as a base model was."""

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
        special = tokenizer.added_tokens_decoder.items()
        in_template = [token_id for token_id, token in special if token.content.strip() and token.content in text]
        untrained = bool(added) or not set(trained_stops) <= {*own_stops, original.eos_token_id}
        return cls(added, tuple(sorted({*added, *in_template, *trained_stops})), untrained)

    def trained_beside(self, lora: LoraConfig | None) -> tuple[int, ...]:
        """Return the tokens whose embeddings train beside an adapter, or a base model would never learn to stop."""
        if lora is None:
            return ()
        inherited = set() if lora.start_from is None else trained_tokens(lora.start_from)
        return tuple(sorted(inherited.union(self.wanted_beside(lora))))

    def wanted_beside(self, lora: LoraConfig) -> tuple[int, ...]:
        """Return the tokens that this run asks to train, whichever a continued adapter has of its own."""
        return self.template if (self.untrained if lora.train_tokens is None else lora.train_tokens) else ()

    def size(self, embeddings: int) -> int:
        """Return the number of embeddings that the model needs, given the number that it has."""
        return max(embeddings, max(self.added, default=0) + 1)

    def grown(self, rows: Tensor) -> Tensor:
        """Return a table that has a row for each old token, extended by rows for the added tokens."""
        if not self.added:
            return rows
        grown = torch.cat([rows, rows.new_zeros(self.size(len(rows)) - len(rows), *rows.shape[1:])])
        for token_id, like in self.added.items():
            grown[token_id] = grown[like].float().mean(dim=0)
        return grown


def add_tokens(
    tokenizer: PreTrainedTokenizerBase,
    wanted: Sequence[str] | None,
    template: str | None,
    special: Collection[str] = (),
) -> None:
    """Give the tokenizer `model.add_tokens` or, where that is unset, what `dataset.chat_template` lacks.

    The template's tokens and the `special` ones structure a chat. The others are ordinary tokens: the data may spell
    them, and decoding keeps them.
    """
    if stray := [token for token in special if token not in (wanted or ())]:
        raise UserError(f"model.special_tokens has {stray[0]}, which model.add_tokens lacks. Add it there too.")
    own = load_template(template) if template else tokenizer.chat_template
    if wanted is None:
        wanted = special = _template_markers(tokenizer, own) if template else []
    if not wanted:
        return
    written = template_text(own) + _probed(tokenizer, own)[0]
    structure = {*special, *tokenizer.special_tokens_map.values()}
    ordinary = [token for token in wanted if token not in structure and not is_marker_of(written, token)]
    known = {token.content: token for token in tokenizer.added_tokens_decoder.values()}
    if missing := [token for token in dict.fromkeys(wanted) if token not in known]:
        tokenizer.add_tokens([AddedToken(token, special=token not in ordinary, normalized=False) for token in missing])
        say(f"New tokens, whose embeddings will be trained: {' '.join(missing)}")
    if ordinary:
        tokenizer.init_kwargs[DATA_TOKENS] = sorted({*tokenizer.init_kwargs.get(DATA_TOKENS, ()), *ordinary})
    if skipped := [token for token in ordinary if token in known and known[token].special]:
        warn(
            f"The tokenizer already has {' '.join(skipped)} as special tokens, which servers drop from an answer. "
            "Decode with skip_special_tokens=false, or use tokens that it does not have."
        )


def _template_markers(tokenizer: PreTrainedTokenizerBase, template: str | dict[str, str]) -> list[str]:
    """Return the template's markers, such as `<|im_end|>`, or none if an answer ends on a token the tokenizer has.

    Some templates mean their markers as text.
    """
    rendered, ending = _probed(tokenizer, template)
    if not _MARKER.search(ending) or any(token.strip() and token in ending for token in tokenizer.get_added_vocab()):
        return []
    return [match[0] for match in (*_MARKER.finditer(rendered), *_BARRED_MARKER.finditer(template_text(template)))]


def _probed(tokenizer: PreTrainedTokenizerBase, template: str | dict[str, str] | None) -> tuple[str, str]:
    """Return a short chat as the template writes it, and the text that follows its answer."""
    if not (source := template.get("default") if isinstance(template, dict) else template):
        return "", ""
    try:
        return probe_exchange(Renderer(tokenizer, template=source))
    except (BadRecord, UserError):  # whatever is wrong with the template is reported at the first record
        return "", ""
