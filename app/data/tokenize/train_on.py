"""Apply `dataset.train_on`, which says which answers are trained, and which of an answer's characters.

The rules hold alike for rendered conversations, plain completions and conversations that were tokenized elsewhere.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from app.config import Markers, TrainOn
from app.data.tokenize.encoder import Span
from app.data.tokenize.spans import blocks, closed_blocks, without

T = TypeVar("T")


@dataclass(frozen=True)
class AnswerParts:
    """A structured message reveals these parts of its answer, even if the template uses markers of its own."""

    spoken: str
    """The spoken text is the message's content without its reasoning."""
    has_reasoning: bool
    reasoning: Sequence[Span] = ()
    calls: Sequence[Span] = ()


@dataclass(frozen=True)
class Supervision:
    train_on: TrainOn
    markers: Markers

    def trained_answers(self, answers: list[T]) -> list[T]:
        return answers if self.train_on.history else answers[-1:]

    def hidden_in_answer(self, text: str, stop: str, parts: AnswerParts | None = None) -> list[Span]:
        """Return the spans of `text + stop` that are not trained. Without `parts`, only inline markers are known."""
        reasoning = self._inline_reasoning(text)
        if parts is None:
            opening, closing = self.markers.reasoning
            thought = "".join(text[start:end] for start, end in reasoning).replace(opening, "").replace(closing, "")
            parts = AnswerParts(without(text, reasoning), has_reasoning=bool(thought.strip()))

        hidden = closed_blocks(text, self.markers.tool_response)
        if not self.train_on.reasoning:
            hidden += [*reasoning, *parts.reasoning]
        if not self.train_on.tool_calls:
            calls = [*blocks(text, self.markers.tool_call), *parts.calls]
            hidden += calls
            speech = without(parts.spoken, blocks(parts.spoken, self.markers.tool_call))
            if calls and not speech.strip():
                # After nothing but a call, the stop token alone would teach the model to say nothing.
                first_call = min(start for start, _ in calls)
                hidden.append((first_call if parts.has_reasoning else 0, len(text) + len(stop)))
        return hidden

    def _inline_reasoning(self, text: str) -> list[Span]:
        opening, closing = self.markers.reasoning
        before, closed, _ = text.partition(closing)
        opened_by_prompt = bool(closed) and opening not in before
        return blocks(text, self.markers.reasoning, already_open=opened_by_prompt)
