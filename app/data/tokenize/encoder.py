"""Tokenize text so that special tokens in the data stay text, and an answer never merges with its prompt."""

import functools
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from app.data.record import BadRecord

# BREAK is a Unicode noncharacter. Put inside a special token's spelling, it keeps the template and the tokenizer
# from recognising it; the tokenizer's normalizer then takes it out again.
BREAK = "\ufdd0"
_NOT_TEXT = re.compile(f"[{BREAK}\ud800-\udfff]")
_ANCHOR_CHARACTERS = 24
DATA_TOKENS = "spanloom_data_tokens"
"""This setting of a tokenizer lists the tokens that the user added for the data, such as labels."""

Span = tuple[int, int]


@dataclass(frozen=True)
class Encoded:
    text: str
    ids: list[int]
    find_spans: Callable[[], list[Span]]

    @functools.cached_property
    def spans(self) -> list[Span]:
        """Return each token's character span. Spans double the cost of tokenizing, and most records need none."""
        return self.find_spans()


class Encoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: str, markers: Iterable[str]) -> None:
        self._definition: str = tokenizer.backend_tokenizer.to_str()
        self._plain = _bare(self._definition)
        markers = set(markers)
        of_data = tokenizer.init_kwargs.get(DATA_TOKENS, ())
        # Not every token that structures a chat is flagged as special; nor is every added token structure.
        self.controls: dict[str, int] = {
            token.content: token_id
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if len(token.content.strip()) > 1
            and (
                token.content in markers
                or is_marker_of(template, token.content)
                or ((token.special or token.content.startswith(("<|", "<｜"))) and token.content not in of_data)
            )
        }
        self.control_ids = frozenset(self.controls.values())
        self._anchor_ids = functools.lru_cache(maxsize=256)(lambda anchor: self.encode(anchor).ids)
        self._unknown_id = tokenizer.unk_token_id
        self.pattern = re.compile("|".join(map(re.escape, sorted(self.controls, key=len, reverse=True))) or "(?!)")

    def escape(self, text: str, keep: frozenset[str] = frozenset()) -> str:
        """Insert BREAK into every control token that the text spells, apart from the tokens in `keep`."""
        return self.pattern.sub(lambda m: m[0] if m[0] in keep else m[0][0] + BREAK + m[0][1:], text)

    @staticmethod
    def require_text(text: str) -> None:
        if found := _NOT_TEXT.search(text):
            raise BadRecord(f"the text holds U+{ord(found[0]):04X}, which is not a character")

    def encode(self, text: str, earlier: Encoded | None = None) -> Encoded:
        """Reuse the tokens of `earlier` up to a shared control token, since later text cannot change them."""
        if earlier is not None:
            for index in reversed(range(len(earlier.ids))):
                start, end = earlier.spans[index]
                if earlier.ids[index] in self.control_ids and text.startswith(earlier.text[:end]):
                    rest = self.encode(text[start:])
                    if rest.ids[0] != earlier.ids[index]:
                        break
                    spans = earlier.spans[:index] + _moved(rest.spans, start)
                    return Encoded(text, earlier.ids[:index] + rest.ids, spans.copy)
        tokenizer = self._unbreaking if BREAK in text else self._plain
        ids = tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        encoded = Encoded(text, ids, lambda: tokenizer.encode(text, add_special_tokens=False).offsets)
        if BREAK in text:
            for token_id, (start, end) in zip(encoded.ids, encoded.spans, strict=True):
                if token_id in self.control_ids and token_id != self._unknown_id and BREAK in text[start:end]:
                    raise BadRecord(
                        f"the tokenizer cannot spell {text[start:end].replace(BREAK, '')} as plain text. "
                        "If the token is meant, add dataset.parse_special_tokens=true"
                    )
        return encoded

    def continuation(self, prompt: str, answer: str) -> Encoded:
        """Tokenize the answer as a continuation of the prompt.

        Tokenized alone, an answer may gain a space in front. So it is tokenized after the end of the prompt
        or, if the two would merge, after something else that it does not merge with.
        """
        for anchor in (prompt[-_ANCHOR_CHARACTERS:], "\n", "a", "0"):
            before, both = self._anchor_ids(anchor), self.encode(anchor + answer)
            if both.ids[: len(before)] == before:
                break
        else:
            return self.encode(answer)
        return Encoded(answer, both.ids[len(before) :], lambda: _moved(both.spans[len(before) :], -len(anchor)))

    @functools.cached_property
    def _unbreaking(self) -> Tokenizer:
        definition = json.loads(self._definition)
        for token in definition["added_tokens"]:
            if token["content"] in self.controls:
                token["normalized"] = False  # matched before the break is taken out
        steps = [{"type": "Replace", "pattern": {"String": BREAK}, "content": ""}, definition["normalizer"]]
        definition["normalizer"] = {"type": "Sequence", "normalizers": [step for step in steps if step]}
        return _bare(json.dumps(definition))


def is_marker_of(template: str, token: str) -> bool:
    """Tell whether a chat template writes the token. A plain word may be in its source by chance."""
    return not token.strip().isalnum() and token in template


def _moved(spans: list[Span], by: int) -> list[Span]:
    return [(start + by, end + by) for start, end in spans]


def _bare(definition: str) -> Tokenizer:
    tokenizer = Tokenizer.from_str(definition)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.post_processor = None  # it would trim spaces from the offsets
    return tokenizer
