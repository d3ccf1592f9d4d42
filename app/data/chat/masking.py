"""Locate the parts of a conversation in its rendering, by rendering it again with one part changed."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from app.data.chat.answers import Answer, AnswerWriter
from app.data.chat.probe import shared_prefix
from app.data.issues import DataIssue, Issues
from app.data.record import Message
from app.data.tokenize.encoder import BREAK, Span
from app.data.tokenize.spans import blocks, changed, closed_blocks
from app.data.tokenize.train_on import AnswerParts, Supervision

# This replaces a message's text. No record holds these characters, so no edge of it matches by chance.
_PLACEHOLDER = f"{BREAK}{BREAK}"
_LOST = {
    "system": DataIssue.LOST_SYSTEM,
    "developer": DataIssue.LOST_SYSTEM,
    "user": DataIssue.LOST_USER,
    "tool": DataIssue.LOST_RESULTS,
}


@dataclass(frozen=True)
class Masker:
    writer: AnswerWriter
    supervision: Supervision
    controls: re.Pattern[str]

    def hidden_in_answer(self, history: Sequence[Message], message: Message, prompt: str, answer: Answer) -> list[Span]:
        train_on, markers, stop = self.supervision.train_on, self.supervision.markers, answer.stop or ""
        text = answer.text.removesuffix(stop)
        reasoning, plain = self.writer.split_reasoning(message)

        def text_of(variant: Message) -> str:
            other = self.writer.write(history, variant, prompt, Counter())
            return "" if other is None else other.text.removesuffix(other.stop or "")

        # Finding a part takes another rendering, so that is done only for the parts that are not trained.
        parts = AnswerParts(plain.content, has_reasoning=bool(reasoning))
        if not train_on.reasoning and reasoning and reasoning in text and markers.reasoning[1] not in text:
            parts = replace(parts, reasoning=[(0, self._reasoning_end(text, reasoning, text_of(plain)))])
        if not train_on.tool_calls and message.tool_calls and self.writer.traits.keeps_calls:
            without_calls = text_of(replace(message, tool_calls=(), content=message.content or _PLACEHOLDER))
            parts = replace(parts, calls=[self._calls(text, without_calls, plain.content.strip())])
        return self.supervision.hidden_in_answer(text, stop, parts)

    def _calls(self, text: str, without_calls: str, spoken: str) -> Span:
        """Return the calls' span, up to any later `spoken` text, else to the end, as calls may close like text."""
        marked = blocks(text, self.supervision.markers.tool_call)
        start = min([shared_prefix(text, without_calls, self.controls), *(start for start, _ in marked)])
        text_follows = spoken and spoken not in text[:start] and spoken in text
        return start, text.rindex(spoken) if text_follows else len(text)

    def _reasoning_end(self, text: str, reasoning: str, without: str) -> int:
        """Return where the reasoning ends, past its closing token and any other text written only because of it."""
        end = text.index(reasoning) + len(reasoning)
        closer = self.controls.match(text, len(text) - len(text[end:].lstrip()))
        common_ending = os.path.commonprefix([text[::-1], without[::-1]])
        return max(closer.end() if closer else end, len(text) - len(common_ending))

    def in_prompt(
        self, history: Sequence[Message], new: Sequence[int], prompt: str, start: int | None
    ) -> tuple[list[Span], list[Span]]:
        """Return the spans of the `new` messages that `train_on.prompts` trains, and the inline results to exclude.

        `start` is where those messages begin, if that is known. If they include tool results or skipped messages,
        only the other messages' own text is trained, since the template's text between them has no known owner.
        """
        if not self.supervision.train_on.prompts:
            return [], []
        results = closed_blocks(prompt, self.supervision.markers.tool_response)
        wanted = [at for at in new if history[at].role not in ("assistant", "tool") and history[at].trained]
        if start is not None and len(wanted) == len(new):
            return [(start, len(prompt))], results
        variants = (self._prompt_with(history, at, replace(history[at], content=_PLACEHOLDER)) for at in wanted)
        return [changed(prompt, variant) for variant in variants], results

    def prompt_weights(self, history: Sequence[Message], new: Sequence[int], prompt: str) -> dict[Span, float]:
        """Under `train_on.prompts`, map the span of each `new` prompt message whose weight is not 1 to that weight."""
        if not self.supervision.train_on.prompts:
            return {}
        return {
            changed(prompt, self._prompt_with(history, at, replace(message, content=_PLACEHOLDER))): message.weight
            for at in new
            if (message := history[at]).weight != 1 and message.role != "assistant"
        }

    def earlier_answer(
        self, history: Sequence[Message], at: int, prompt: str, issues: Issues
    ) -> tuple[int, Answer] | None:
        """Return the start and the text of an earlier answer within `prompt`, for `dataset.rendering=single`."""
        traits, message = self.writer.traits, history[at]
        if message.tool_calls and not traits.keeps_calls:
            issues[DataIssue.LOST_CALLS] += 1
            if not message.content.strip():
                return None
        start = self._start_of_answer(history, at, prompt)
        if start is None:
            issues[DataIssue.UNRECONCILED] += 1
            return None
        # Nothing of the next message, least of all a tool's result, may be taken for part of this answer.
        limit = len(prompt)
        if at + 1 < len(history):
            variant = self._prompt_with(history, at + 1, replace(history[at + 1], content=_PLACEHOLDER))
            limit = changed(prompt, variant)[0]
        reasoning, plain = self.writer.split_reasoning(message)
        last_words = message.tool_calls[-1].name if message.tool_calls and traits.keeps_calls else plain.content.strip()
        # Some templates close a turn's reasoning with the token that closes the turn.
        after = prompt.find(reasoning, start, limit) + len(reasoning) if reasoning in prompt[start:limit] else start
        after = max(prompt.find(last_words, after, limit), start)
        stops = (traits.text_ending.stop, traits.call_ending.stop if message.tool_calls else traits.earlier_stop)
        stop = next((token for token in self.controls.finditer(prompt, after, limit) if token[0] in stops), None)
        if stop:
            end = stop.end()
        else:
            end = after + len(last_words) if prompt.startswith(last_words, after) else after
        answer = Answer(prompt[start:end], stop[0] if stop else None)
        issues[DataIssue.NO_STOP] += stop is None
        if reasoning not in answer.text:
            issues[DataIssue.SINGLE_REASONING] += 1
            issues[DataIssue.SINGLE_CHARACTERS] += len(reasoning)
        return start, answer

    def _start_of_answer(self, history: Sequence[Message], at: int, prompt: str) -> int | None:
        own_prompt = self.writer.render(history[:at], prompt=True)
        if prompt.startswith(own_prompt):
            return len(own_prompt)
        # The second dummy message is for a template that leaves out the text beside a call.
        for dummy in (replace(history[at], content=_PLACEHOLDER, reasoning=""), Message("assistant", _PLACEHOLDER)):
            before, found, _ = self._prompt_with(history, at, dummy).partition(_PLACEHOLDER)
            if found:
                return shared_prefix(prompt, before.removesuffix(self.writer.traits.earlier_turn.lead), self.controls)
        return None

    def count_lost_messages(self, history: Sequence[Message], first_new: int, prompt: str, issues: Issues) -> None:
        """Report the first message or a new message as lost if its text makes no difference to the prompt."""
        for at in {0, *range(first_new, len(history))}:
            message = history[at]
            issue = _LOST.get(message.role)
            if issue is None or issues[issue] or message.content.strip() in prompt:
                continue
            issues[issue] += self._prompt_with(history, at, replace(message, content=_PLACEHOLDER)) == prompt

    def _prompt_with(self, history: Sequence[Message], at: int, message: Message) -> str:
        return self.writer.render([*history[:at], message, *history[at + 1 :]], prompt=True)
