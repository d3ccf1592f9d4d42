"""Derive the loss masks of conversations that were tokenized elsewhere, from the tokens alone.

Delimiters are not looked for as runs of ids, since the newline that ends one may have merged with the text after
it. The tokens are decoded instead, each control token to one placeholder character that no text can produce.
"""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from app.data.chat.probe import TemplateTraits
from app.data.record import BadRecord
from app.data.sample import Draft, Sample
from app.data.tokenize.encoder import Encoder, Span
from app.data.tokenize.spans import blocks
from app.data.tokenize.train_on import Supervision
from app.messages import UserError

_FIRST_PLACEHOLDER = 0x100000  # the start of a Unicode plane for private use
_PLACEHOLDERS = re.compile(f"[{chr(_FIRST_PLACEHOLDER)}-{chr(0x10FFFF)}]")
_TOOL_ROLES = ("tool", "ipython", "function", "observation")


@dataclass(frozen=True)
class Turns:
    """An assistant's turn begins with `header` and ends with any one of `endings`."""

    header: str
    endings: tuple[str, ...]

    @classmethod
    def chatml(cls) -> "Turns":
        return cls("<|im_start|>assistant\n", ("<|im_end|>",))

    @classmethod
    def of(cls, traits: TemplateTraits) -> "Turns":
        if traits.text_ending.stop is None or not traits.assistant_header.strip():
            raise UserError(
                "The chat template does not show how an assistant's turn begins and ends. "
                "Set dataset.markers.assistant to those two delimiters, or add dataset.plain_text=true."
            )
        stops = (traits.text_ending.stop, traits.call_ending.stop, traits.earlier_stop)
        return cls(traits.assistant_header, tuple(filter(None, stops)))


class _Turn(NamedTuple):
    """A turn's bounds are character positions in the decoded tokens."""

    start: int
    stop_start: int
    end: int
    """The end equals `stop_start` if the turn was cut short and has no stop token."""


class TokenMasker:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, encoder: Encoder, supervision: Supervision, turns: Turns
    ) -> None:
        self._tokenizer, self._encoder, self._header = tokenizer, encoder, turns.header
        self._placeholders = {token: chr(_FIRST_PLACEHOLDER + n) for n, token in enumerate(encoder.controls.values())}
        self._spelling = functools.cache(self._spell_token)
        self._anchor = encoder.encode("a").ids
        markers = supervision.markers
        spelt_markers = replace(
            markers,
            reasoning=[*map(self._spell, markers.reasoning)],
            tool_call=[*map(self._spell, markers.tool_call)],
            tool_response=[*map(self._spell, markers.tool_response)],
        )
        self._supervision = replace(supervision, markers=spelt_markers)
        # A generation prompt may go on to open the reasoning, which the model then does not write.
        header, opened, rest = turns.header.partition(markers.reasoning[0])
        self._answer = re.compile(f"{self._pattern(header)}(?:{self._pattern(opened + rest)})?")
        self._ending = re.compile("|".join(map(self._pattern, turns.endings)))
        roles = [self._pattern(header.replace("assistant", role)) for role in _TOOL_ROLES if "assistant" in header]
        self._tool_turn = re.compile("|".join(roles) or "(?!)")

    def draft(self, ids: NDArray[np.int32]) -> Draft:
        spellings = list(map(self._spelling, ids.tolist()))
        text, token_ends = "".join(spellings), np.cumsum(list(map(len, spellings)))
        answers = self._turns(text, self._answer)
        if not answers:
            raise BadRecord(
                f"no assistant turn was found, which would begin with {self._header!r}. To train on every token, "
                "add dataset.plain_text=true. For other delimiters, set dataset.markers.assistant"
            )
        shown, hidden = self._spans(text, answers)
        supervised = _touched(token_ends, shown) & ~_touched(token_ends, hidden)
        supervised[0] = False
        answer_ends = tuple(int(np.searchsorted(token_ends, answer.end)) + 1 for answer in answers)
        stopped = [end for end, turn in zip(answer_ends, answers, strict=True) if turn.end > turn.stop_start]
        stops = frozenset(int(ids[end - 1]) for end in stopped)
        return Draft(Sample(ids, supervised), answer_ends, stops & self._encoder.control_ids)

    def _spans(self, text: str, answers: list[_Turn]) -> tuple[list[Span], list[Span]]:
        """Return the character spans that are trained, and the spans to exclude from them."""
        supervision = self._supervision
        trained = supervision.trained_answers(answers)
        hidden = [(answer.start, answer.end) for answer in answers if answer not in trained]
        for start, stop_start, end in trained:
            inside = supervision.hidden_in_answer(text[start:stop_start], text[stop_start:end])
            hidden += [(start + left, start + right) for left, right in inside]
        if not supervision.train_on.prompts:
            return [(answer.start, answer.end) for answer in trained], hidden
        hidden += [(turn.start, turn.end) for turn in self._turns(text, self._tool_turn)]
        return [(0, answers[-1].end)], hidden + blocks(text, supervision.markers.tool_response)

    def _turns(self, text: str, header: re.Pattern[str]) -> list[_Turn]:
        """Find each turn that `header` opens, from after the header through the turn's ending."""
        turns, at = [], 0
        while found := header.search(text, at):
            ending = self._ending.search(text, found.end())
            stop_start, at = ending.span() if ending else (len(text), len(text))
            turns.append(_Turn(found.end(), stop_start, at))
        return turns

    def _spell(self, text: str) -> str:
        return self._encoder.pattern.sub(lambda found: self._placeholders[self._encoder.controls[found[0]]], text)

    def _pattern(self, delimiter: str) -> str:
        """Return the delimiter's regex. It allows the space that some tokenizers put after a control token."""
        return re.sub(f"({_PLACEHOLDERS.pattern})(?=.)", r"\1 ?", re.escape(self._spell(delimiter)), flags=re.S)

    def _spell_token(self, token: int) -> str:
        if token in self._placeholders:
            return self._placeholders[token]
        # Decoded alone, a token may lose the space that it begins with.
        decode = functools.partial(self._tokenizer.decode, clean_up_tokenization_spaces=False)
        spelling = decode([*self._anchor, token])[len(decode(self._anchor)) :]
        return _PLACEHOLDERS.sub("?", spelling) or "?"


def _touched(token_ends: NDArray[np.int64], spans: Iterable[Span]) -> NDArray[np.bool_]:
    """Return a mask of the tokens that have a character in one of the spans."""
    found = np.zeros(len(token_ends), dtype=np.bool_)
    for start, end in spans:
        if start < end:
            found[np.searchsorted(token_ends, start, "right") : np.searchsorted(token_ends, end) + 1] = True
    return found
