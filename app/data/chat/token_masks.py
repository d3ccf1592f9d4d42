"""Masks for conversations that were tokenized elsewhere, from the tokens alone.

Delimiters are not looked for as runs of ids, since the newline that ends one may have merged with the text after
it. The tokens are spelt out instead, each control token as one character that no text can produce.
"""

import functools
import os
import re
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from app.config import DatasetConfig
from app.data.chat.masking import inline_hidden
from app.data.chat.template import Renderer
from app.data.record import BadRecord, Message
from app.data.sample import Draft, Sample
from app.data.tokenize.encoder import Encoder, Span
from app.data.tokenize.spans import blocks
from app.messages import UserError

CHATML = ("<|im_start|>assistant\n", "<|im_end|>")
_FIRST_STAND_IN = 0x100000  # a plane for private use
_STAND_INS = re.compile(f"[{chr(_FIRST_STAND_IN)}-{chr(0x10FFFF)}]")
_TOOL_ROLES = ("tool", "ipython", "function", "observation")


class TokenMasker:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, encoder: Encoder, config: DatasetConfig) -> None:
        self._tokenizer, self._encoder, self._train_on = tokenizer, encoder, config.train_on
        self._stand_ins = {token: chr(_FIRST_STAND_IN + at) for at, token in enumerate(encoder.controls.values())}
        self._spelling = functools.cache(self._spell_token)
        self._anchor = encoder.encode("a").ids
        markers = config.markers
        self._turn = tuple(markers.assistant or _from_template(tokenizer, encoder, config))
        inline = {
            name: [*map(self._spell, getattr(markers, name))] for name in ("reasoning", "tool_call", "tool_response")
        }
        self._markers = replace(markers, **inline)
        # A generation prompt may go on to open the reasoning, which the model then does not write.
        header, opened, rest = self._turn[0].partition(markers.reasoning[0])
        self._answer = re.compile(f"{self._pattern(header)}(?:{self._pattern(opened + rest)})?")
        self._end = re.compile(self._pattern(self._turn[1]))
        self._stop_ids = frozenset(encoder.encode(self._turn[1]).ids[-1:]) & encoder.control_ids
        roles = [self._pattern(header.replace("assistant", role)) for role in _TOOL_ROLES if "assistant" in header]
        self._tool_turn = re.compile("|".join(roles) or "(?!)")

    def draft(self, ids: NDArray[np.int32]) -> Draft:
        spellings = list(map(self._spelling, ids.tolist()))
        text, ends = "".join(spellings), np.cumsum(list(map(len, spellings)))
        answers = self._turns(text, self._answer)
        if not answers:
            raise BadRecord(
                f"no assistant turn was found, which would begin with {self._turn[0]!r}. To train on every token, "
                "add dataset.plain_text=true. For other delimiters, set dataset.markers.assistant"
            )

        def touched(spans: list[Span]) -> NDArray[np.bool_]:
            found = np.zeros(len(ids), dtype=np.bool_)
            for start, end in spans:
                found[np.searchsorted(ends, start, "right") : np.searchsorted(ends, end) + 1] |= start < end
            return found

        trained = answers if self._train_on.history else answers[-1:]
        hidden = [span for span in answers if span not in trained]
        for start, end in trained:
            inside = inline_hidden(text[start : end - 1], self._train_on, self._markers)
            hidden += [(start + left, start + right) for left, right in inside]
        if self._train_on.prompts:
            trained = [(0, answers[-1][1])]
            hidden += self._turns(text, self._tool_turn) + blocks(text, self._markers.tool_response)
        supervised = touched(trained) & ~touched(hidden)
        supervised[0] = False
        answer_ends = tuple(int(np.searchsorted(ends, end)) + 1 for _, end in answers)
        return Draft(Sample(ids, supervised), answer_ends, self._stop_ids)

    def _turns(self, text: str, header: re.Pattern[str]) -> list[Span]:
        """From after each header through the end of its turn. A sample may have been cut inside its last."""
        turns, at = [], 0
        while found := header.search(text, at):
            end = self._end.search(text, found.end())
            at = end.end() if end else len(text)
            turns.append((found.end(), at))
        return turns

    def _spell(self, text: str) -> str:
        return self._encoder.pattern.sub(lambda found: self._stand_ins[self._encoder.controls[found[0]]], text)

    def _pattern(self, delimiter: str) -> str:
        """Some tokenizers put a space before the text that follows a control token."""
        return re.sub(f"({_STAND_INS.pattern})(?=.)", r"\1 ?", re.escape(self._spell(delimiter)), flags=re.S)

    def _spell_token(self, token: int) -> str:
        if token in self._stand_ins:
            return self._stand_ins[token]
        # Decoded alone, a token may lose the space that it begins with.
        decode = functools.partial(self._tokenizer.decode, clean_up_tokenization_spaces=False)
        return _STAND_INS.sub("?", decode([*self._anchor, token])[len(decode(self._anchor)) :]) or "?"


def _from_template(tokenizer: PreTrainedTokenizerBase, encoder: Encoder, config: DatasetConfig) -> tuple[str, str]:
    """What the generation prompt adds, and what follows an answer's text through the first control token."""
    if tokenizer.chat_template is None:
        return CHATML
    render, question = Renderer(tokenizer, (), config.template_kwargs), [Message("user", "Question")]
    bare, prompt, whole = (
        render(question),
        render(question, prompt=True),
        render([*question, Message("assistant", "Reply")]),
    )
    header = prompt[len(os.path.commonprefix([bare, prompt])) :] or prompt.rpartition("Question")[2]
    ending = whole.rpartition("Reply")[2]
    if not (stop := encoder.pattern.search(ending)) or not header.strip():
        raise UserError(
            "The chat template does not show how an assistant's turn begins and ends. "
            "Set dataset.markers.assistant to those two delimiters, or add dataset.plain_text=true."
        )
    return header, stop[0]
