"""Which characters of an answer, and of its context, `dataset.train_on` supervises."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from app.config import Markers, TrainOn
from app.data.chat.answers import Answer, AnswerWriter
from app.data.chat.probe import shared_prefix
from app.data.issues import DataIssue
from app.data.record import Message
from app.data.tokenize.encoder import BREAK, Span
from app.data.tokenize.spans import blocks, changed, closed_blocks

# Takes the place of a message's text. No record holds these characters, so no edge of it matches by chance.
_STAND_IN = f"{BREAK}{BREAK}"
_LOST = {
    "system": DataIssue.LOST_SYSTEM,
    "developer": DataIssue.LOST_SYSTEM,
    "user": DataIssue.LOST_USER,
    "tool": DataIssue.LOST_RESULTS,
}


def inline_hidden(text: str, train_on: TrainOn, markers: Markers) -> list[Span]:
    """The marked blocks of an answer that are not trained. Its prompt may have opened the reasoning."""
    hidden = closed_blocks(text, markers.tool_response)
    if not train_on.reasoning:
        before, closed, _ = text.partition(markers.reasoning[1])
        hidden += blocks(text, markers.reasoning, already_open=bool(closed) and markers.reasoning[0] not in before)
    if not train_on.tool_calls:
        hidden += blocks(text, markers.tool_call)
    return hidden


@dataclass(frozen=True)
class Masker:
    writer: AnswerWriter
    train_on: TrainOn
    markers: Markers
    controls: re.Pattern[str]

    def hidden_in_answer(self, history: Sequence[Message], message: Message, prompt: str, answer: Answer) -> list[Span]:
        text = answer.text.removesuffix(answer.stop or "")
        hidden = inline_hidden(text, self.train_on, self.markers)
        reasoning, plain = self.writer.split_reasoning(message)

        def text_of(variant: Message) -> str:
            other = self.writer.write(history, variant, prompt, Counter())
            return "" if other is None else other.text.removesuffix(other.stop or "")

        if not self.train_on.reasoning and reasoning and reasoning in text and self.markers.reasoning[1] not in text:
            hidden.append((0, self._reasoning_end(text, reasoning, text_of(plain))))  # the template's own markers
        if not self.train_on.tool_calls:
            calls = blocks(text, self.markers.tool_call)
            if message.tool_calls and self.writer.traits.keeps_calls:
                other = text_of(replace(message, tool_calls=(), content=message.content or _STAND_IN))
                start = min([shared_prefix(text, other, self.controls), *(start for start, _ in calls)])
                # To the end, since what closes a call may look like what closes a text; or to a text that follows.
                words = plain.content.strip()
                follows = words and words not in text[:start] and words in text
                calls.append((start, text.rindex(words) if follows else len(text)))
            hidden += calls
            spoken = plain.content
            for start, end in reversed(blocks(spoken, self.markers.tool_call)):
                spoken = spoken[:start] + spoken[end:]
            # After nothing but a call, the stop token alone would teach the model to say nothing.
            if calls and not spoken.strip():
                hidden.append((min(start for start, _ in calls) if reasoning else 0, len(answer.text)))
        return hidden

    def _reasoning_end(self, text: str, reasoning: str, without: str) -> int:
        """Past the reasoning, the token that closes it, and whatever else is there only because of it."""
        end = text.index(reasoning) + len(reasoning)
        closer = self.controls.match(text, len(text) - len(text[end:].lstrip()))
        return max(closer.end() if closer else end, len(text) - len(os.path.commonprefix([text[::-1], without[::-1]])))

    def in_prompt(
        self, history: Sequence[Message], new: Sequence[int], prompt: str, start: int | None
    ) -> tuple[list[Span], list[Span]]:
        """What `train_on.prompts` supervises of the `new` messages, and the inline tool results within that.

        `start` is where those messages begin, if that is known. Beside tool results or skipped messages only
        the others' own text is supervised, since nothing says whose the template's text between them is.
        """
        if not self.train_on.prompts:
            return [], []
        results = closed_blocks(prompt, self.markers.tool_response)
        wanted = [at for at in new if history[at].role not in ("assistant", "tool") and history[at].trained]
        if start is not None and len(wanted) == len(new):
            return [(start, len(prompt))], results
        variants = (self._prompt_with(history, at, replace(history[at], content=_STAND_IN)) for at in wanted)
        return [changed(prompt, variant) for variant in variants], results

    def earlier_answer(
        self, history: Sequence[Message], at: int, prompt: str, issues: Counter[DataIssue]
    ) -> tuple[int, Answer] | None:
        """For `dataset.rendering=single`: where a prompt holds an earlier answer, and its text there."""
        traits, message = self.writer.traits, history[at]
        if message.tool_calls and not traits.keeps_calls:
            issues[DataIssue.LOST_CALLS] += 1
            if not message.content.strip():
                return None
        start = self._start_of_answer(history, at, prompt)
        if start is None:
            issues[DataIssue.UNRECONCILED] += 1
            return None
        # Nothing of the next message, least of all a tool's result, may be taken for this one's.
        limit = len(prompt)
        if at + 1 < len(history):
            variant = self._prompt_with(history, at + 1, replace(history[at + 1], content=_STAND_IN))
            limit = changed(prompt, variant)[0]
        reasoning, plain = self.writer.split_reasoning(message)
        last_words = message.tool_calls[-1].name if message.tool_calls and traits.keeps_calls else plain.content.strip()
        # Some templates close a turn's reasoning with the token that closes the turn.
        after = prompt.find(reasoning, start, limit) + len(reasoning) if reasoning in prompt[start:limit] else start
        after = max(prompt.find(last_words, after, limit), start)
        stops = (traits.text_ending.stop, traits.call_ending.stop if message.tool_calls else traits.earlier_stop)
        stop = next((token for token in self.controls.finditer(prompt, after, limit) if token[0] in stops), None)
        end = stop.end() if stop else after + len(last_words) * prompt.startswith(last_words, after)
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
        # The second is for a template that leaves out the text beside a call.
        for stand_in in (replace(history[at], content=_STAND_IN, reasoning=""), Message("assistant", _STAND_IN)):
            before, found, _ = self._prompt_with(history, at, stand_in).partition(_STAND_IN)
            if found:
                return shared_prefix(prompt, before.removesuffix(self.writer.traits.earlier_turn.lead), self.controls)
        return None

    def count_lost_messages(
        self, history: Sequence[Message], first_new: int, prompt: str, issues: Counter[DataIssue]
    ) -> None:
        """Of the opening message and the new ones, those whose text makes no difference to the prompt."""
        for at in {0, *range(first_new, len(history))}:
            message = history[at]
            issue = _LOST.get(message.role)
            if issue is None or issues[issue] or message.content.strip() in prompt:
                continue
            issues[issue] += self._prompt_with(history, at, replace(message, content=_STAND_IN)) == prompt

    def _prompt_with(self, history: Sequence[Message], at: int, message: Message) -> str:
        return self.writer.render([*history[:at], message, *history[at + 1 :]], prompt=True)
