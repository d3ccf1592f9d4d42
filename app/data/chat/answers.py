"""Work out the text that a model should generate for one assistant message, after its generation prompt."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from app.data.chat.probe import FIRST_QUESTION, THOUGHT, TemplateTraits
from app.data.chat.template import Renderer
from app.data.issues import DataIssue, Finding, Issues
from app.data.record import BadRecord, Message


@dataclass(frozen=True)
class Answer:
    text: str
    """The text includes the stop token."""
    stop: str | None


@dataclass(frozen=True)
class AnswerWriter:
    render: Renderer
    traits: TemplateTraits
    markers: tuple[str, str]
    """These two markers open and close a reasoning block."""

    @property
    def empty_reasoning(self) -> Finding:
        fix = "to leave the block out of the loss, add dataset.train_on.reasoning=false"
        if switch := self.traits.reasoning_switch:
            fix = f"to train the model's mode without reasoning, add +dataset.template_kwargs.{switch}=false"
        return DataIssue.EMPTY_REASONING.about(fix)

    def write(self, history: Sequence[Message], message: Message, prompt: str, issues: Issues) -> Answer | None:
        """Return the answer that follows `prompt`, the rendering of `history`, or None if it cannot be trained."""
        if message.tool_calls and not self.traits.keeps_calls:
            issues[DataIssue.LOST_CALLS] += 1
            if not message.content.strip():
                return None
            message = replace(message, tool_calls=())
        reasoning, plain = self.split_reasoning(message)

        for attempt, (context, opening) in enumerate(self._contexts(history, prompt)):
            turn, joined = self._turn(context, opening, message, reasoning, plain)
            answer = None if turn is None else self._through_stop(turn, message)
            if answer is None:
                continue
            issues[DataIssue.JOINED] += joined or attempt > 0
            issues[DataIssue.NO_STOP] += answer.stop is None
            issues[DataIssue.LOST_REASONING] += reasoning not in answer.text
            issues[DataIssue.OPEN_REASONING] += self._opens_reasoning(prompt) and self.markers[1] not in answer.text
            if not reasoning and self.markers[1] in answer.text and self.markers[1] not in message.content:
                issues[self.empty_reasoning] += 1
            issues[DataIssue.EMPTY_ANSWER] += not (message.content.strip() or message.tool_calls or reasoning)
            issues[DataIssue.EARLY_STOP] += answer.stop is not None and answer.text.count(answer.stop) > 1
            if message.tool_calls and plain.content.strip() not in answer.text:
                issues[DataIssue.LOST_TEXT] += self._loses(context, plain, replace(plain, content=""))
            if len(message.tool_calls) > 1:
                first_call_only = replace(plain, tool_calls=plain.tool_calls[:1])
                issues[DataIssue.LOST_CALLS] += self._loses(context, plain, first_call_only)
            return answer
        issues[DataIssue.UNRECONCILED] += 1
        return None

    def split_reasoning(self, message: Message) -> tuple[str, Message]:
        """Return the reasoning, from its field or a block that opens the content, and the message without it."""
        opening, closing = self.markers
        block, closed, rest = message.content.lstrip().partition(closing)
        if closed and not message.reasoning and (block.startswith(opening) or opening not in block):
            return block.removeprefix(opening).strip(), replace(message, content=rest.lstrip("\n"))
        return message.reasoning.strip(), replace(message, reasoning="") if message.reasoning else message

    def _contexts(self, history: Sequence[Message], prompt: str) -> Iterator[tuple[Sequence[Message], str]]:
        """Yield the true history and prompt, then simpler pairs, in case a new answer changes how history renders."""
        yield history, prompt
        spoken = [self.split_reasoning(m)[1] if m.role == "assistant" else m for m in history if m.role != "system"]
        for context in (spoken, [FIRST_QUESTION]):
            try:
                rendered = self.render(context, prompt=True)
            except BadRecord:
                continue
            yield context, rendered

    def _turn(
        self, context: Sequence[Message], prompt: str, message: Message, reasoning: str, plain: Message
    ) -> tuple[str | None, bool]:
        """Return the rendered turn that follows the prompt, and whether it had to be pieced together."""
        turn = self._after(prompt, context, message)
        if turn is not None and not (reasoning and self._spoils_reasoning(prompt, turn, message, reasoning)):
            return turn, False
        # Render a placeholder to get the template's own reasoning block, then put in the real reasoning, if any.
        if self.render.style.inline_reasoning is None:
            turn = self._after(prompt, context, replace(plain, reasoning=THOUGHT))
            if turn is not None and THOUGHT in turn and (reasoning or turn.lstrip().startswith(THOUGHT)):
                return turn.replace(THOUGHT, reasoning), True
        turn = self._plain_turn(context, prompt, plain)
        return None if turn is None else self._with_reasoning(prompt, turn, reasoning), True

    def _after(self, start: str, context: Sequence[Message], message: Message) -> str | None:
        """Render `message` after `context` and return what follows `start`, or None if `start` is no prefix."""
        text = self.render([*context, message])
        return text[len(start) :] if text.startswith(start) else None

    def _spoils_reasoning(self, prompt: str, turn: str, message: Message, reasoning: str) -> bool:
        """Tell whether the template added a second reasoning block, or wrote a block without the reasoning."""
        (opening, closing), opens = self.markers, self._opens_reasoning(prompt)
        written = turn.count(closing) + prompt.rstrip().endswith(closing)
        given = max(message.content.count(closing) + bool(message.reasoning), 1)
        doubled = written > given or (opens and turn.lstrip().startswith(opening))
        return doubled or (reasoning not in turn and (opens or closing in turn))

    def _plain_turn(self, context: Sequence[Message], prompt: str, plain: Message) -> str | None:
        """Return the turn without reasoning, after the part of the prompt that a finished turn also begins with."""
        turn, divergence = self._after(prompt, context, plain), self.traits.last_turn
        if turn is None and divergence.opener and prompt.endswith(divergence.opener):
            turn = self._after(prompt.removesuffix(divergence.opener), context, plain)
            turn = None if turn is None else turn.removeprefix(divergence.lead)
        if turn is None and self._opens_reasoning(prompt):
            turn = self._after(prompt[: prompt.rindex(self.markers[0])], context, plain)
        return turn

    def _with_reasoning(self, prompt: str, turn: str, reasoning: str) -> str:
        """Insert the reasoning into the block that the prompt opens, or into an empty block that begins the turn."""
        opening, closing = self.markers
        if self._opens_reasoning(prompt):
            has_block = turn.lstrip().startswith((opening, closing)) and closing in turn  # a call may spell it too
            body = turn.partition(closing)[2] if has_block else turn
            return f"{reasoning}\n{closing}\n\n{body.lstrip()}"
        return turn.replace(opening, opening + reasoning, 1) if turn.lstrip().startswith(opening + closing) else turn

    def _opens_reasoning(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.markers[0])

    def _through_stop(self, turn: str, message: Message) -> Answer | None:
        ending = self.traits.call_ending if message.tool_calls else self.traits.text_ending
        if ending.stop is None:
            return Answer(turn, None)
        body = turn.removesuffix(ending.trailer)
        for stop in (ending.stop, self.traits.text_ending.stop):
            if stop and body.rstrip().endswith(stop):
                return Answer(body.rstrip(), stop)
        if ending.missing:
            return Answer(turn + ending.missing, ending.stop)
        return None

    def _loses(self, context: Sequence[Message], message: Message, reduced: Message) -> bool:
        """Tell whether the template renders `message` exactly as `reduced`, a copy with one part removed."""
        return self.render([*context, message]) == self.render([*context, reduced])
