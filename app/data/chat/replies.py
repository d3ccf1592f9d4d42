"""Split a generated answer into its reasoning, its text and its tool calls, by the chat template's own syntax."""

import functools
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from app.config import DatasetConfig
from app.data.chat.calls import PROBE_CALLS, PROBE_TOOL, UNREADABLE, CallSyntax
from app.data.chat.conversation import ChatTokenizer
from app.data.chat.probe import ANSWER, FIRST_QUESTION, THOUGHT
from app.data.chat.template import template_text
from app.data.issues import Issues
from app.data.record import BadRecord, Conversation, Message, ToolCall
from app.data.tokenize.encoder import Encoder

_TAG = r"<[^<>]*>|\[/?[A-Z_]+\]"
_PLAIN = Message("assistant", ANSWER)
_REASONED = replace(_PLAIN, reasoning=THOUGHT)
# Cohere's templates take the reasoning before a call from a field of their own.
_PLANNED = Message("assistant", tool_calls=(PROBE_CALLS[0],), extra={"tool_plan": THOUGHT})
# A record may turn on reasoning that the run's own variables leave off.
_VARIABLES: tuple[dict[str, Any], ...] = ({}, {"enable_thinking": True, "thinking": True})


@dataclass(frozen=True)
class Reply:
    text: str
    """The text has neither the reasoning that opens the reply, nor what the template writes around an answer."""
    reasoning_blocks: int
    """This many blocks of reasoning are left in the text, since they never ended or began too late."""
    has_lead: bool
    """The reply has what the template writes before a plain answer, such as the name of its channel."""
    calls: list[ToolCall]


class ReplyReader:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, config: DatasetConfig, stop_ids: list[int]) -> None:
        markers = config.markers
        self._template = template_text(tokenizer.chat_template)
        encoder = Encoder(tokenizer, self._template, [*markers.reasoning, *markers.tool_call, *markers.tool_response])
        self._chat = ChatTokenizer(tokenizer, encoder, config, stop_ids)

        cases = itertools.product((_PLAIN, _REASONED), ((), (PROBE_TOOL,)), _VARIABLES)
        answers = [self.written(*case) for case in cases]
        blocks = (_reasoning_markers(*answer) for answer in [*answers, self.written(_PLANNED, (PROBE_TOOL,))])
        self._blocks = list(dict.fromkeys([*filter(None, blocks), (markers.reasoning[0], markers.reasoning[1])]))
        parts = [self._after_reasoning(*answer)[0].partition(ANSWER) for answer in answers if ANSWER in answer[0]]
        self._leads = sorted({_lead(before) for before, _, _ in parts}, key=len, reverse=True) or [""]
        self._tails = sorted({after.strip() for _, _, after in parts}, key=len, reverse=True)

        self.calls = self._call_syntax("".join(answer for answer, _ in answers), markers.tool_call)
        """The call syntax is None if the template writes calls in a way that cannot be read back."""

    def read(self, reply: str, prompt: str, known: Sequence[ToolCall] = ()) -> Reply:
        """Split the reply to `prompt`. The `known` calls give the types of arguments where the syntax does not."""
        rest, is_open = self._after_reasoning(reply, prompt)
        blocks = is_open + sum(rest.count(opening) for opening, _ in self._blocks)
        has_lead = any(lead in rest for lead in self._leads)
        unled = self._without_lead(rest)
        tail = next(filter(unled.rstrip().endswith, self._tails), "")
        calls = [] if self.calls is None else self.calls.read(self._with_call_opening(rest, prompt), known)
        return Reply(unled.rstrip().removesuffix(tail).strip(), blocks, has_lead, calls)

    def message(self, reply: str, prompt: str, known: Sequence[ToolCall] = (), calls_apart: bool = True) -> Message:
        """Return the message that the template would write as this reply. Calls that cannot be read stay text."""
        rest, is_open = self._after_reasoning(reply, prompt)
        reasoning = reply if is_open else reply.removesuffix(rest)
        for opening, closing in self._blocks:
            reasoning = reasoning.strip().removeprefix(opening).removesuffix(closing).strip()
        if is_open:
            return Message("assistant", reasoning=reasoning)
        read = self.read(reply, prompt, known)
        if calls_apart and self.calls and read.calls and read.calls[-1].name != UNREADABLE:
            text = self.calls.outside(self._with_call_opening(rest, prompt).strip(), known)
            return Message("assistant", text, reasoning, tuple(read.calls))
        return Message("assistant", reply if read.text == reply.strip() else read.text, reasoning)

    def message_so_far(self, reply: str, prompt: str) -> Message:
        """Read a reply that is still being written. Any call, and what may become a marker, are left out."""
        markers = [
            *itertools.chain(*self._blocks),
            *self._leads,
            *self._tails,
            self.calls.opening if self.calls else "",
        ]
        begun = (marker[:end] for marker in markers for end in range(1, len(marker)))
        reply = reply.removesuffix(max(filter(reply.endswith, begun), key=len, default=""))
        message = self.message(reply, prompt, calls_apart=False)
        end = self.calls.start(message.content) if self.calls else None
        return replace(message, content=message.content[:end])

    @functools.cached_property
    def writes_calls(self) -> bool:
        """Tell whether the template writes tool calls. Otherwise a message can only spell them in its text."""
        messages = (Message("assistant", tool_calls=(call,)) for call in PROBE_CALLS)
        return any(self.written(message, (PROBE_TOOL,))[0] for message in messages)

    def _with_call_opening(self, rest: str, prompt: str) -> str:
        """Return a reply without its lead, and with the opening of its first call if the prompt has written that."""
        unled = self._without_lead(rest)
        opening = self.calls.opening if self.calls else ""
        return opening + unled if unled == rest.lstrip() and prompt.rstrip().endswith(opening) else unled

    def written(
        self, message: Message, tools: tuple[dict[str, Any], ...] = (), variables: dict[str, Any] | None = None
    ) -> tuple[str, str]:
        """Return `message` as the answer to a made-up question, less its stop token, and the prompt for that answer.

        Both are empty if the template cannot write the message.
        """
        if not self._template:
            return "", ""
        try:
            writer = self._chat.writer(Conversation((FIRST_QUESTION, message), tools, variables or {}), Issues())
            prompt = writer.render([FIRST_QUESTION], prompt=True)
            answer = writer.write([FIRST_QUESTION], message, prompt, Issues())
        except BadRecord:
            return "", ""
        return ("", "") if answer is None else (answer.text.removesuffix(answer.stop or ""), prompt)

    def _call_syntax(self, plain: str, markers: Sequence[str]) -> CallSyntax | None:
        writes_calls = False
        for call in PROBE_CALLS:
            messages = (Message("assistant", tool_calls=(call,) * count) for count in (1, 2))
            rests = (self._after_reasoning(*self.written(message, (PROBE_TOOL,)))[0] for message in messages)
            once, twice = (self._without_lead(rest) if any(self._leads) else rest for rest in rests)
            if syntax := CallSyntax.of(call, once, twice, plain, markers):
                return syntax
            writes_calls |= bool(once)
        return None if writes_calls else CallSyntax.between(markers)

    def _after_reasoning(self, reply: str, prompt: str) -> tuple[str, bool]:
        """Return what follows the reasoning that opens a reply, or the whole reply and True if that never ends."""
        for opening, closing in self._blocks:
            if reply.lstrip().startswith((opening, closing)) or prompt.rstrip().endswith(opening):
                _, closed, rest = reply.partition(closing)
                return (rest, False) if closed else (reply, True)
        return reply, False

    def _without_lead(self, rest: str) -> str:
        rest = rest.lstrip()
        return rest.removeprefix(next(filter(rest.startswith, self._leads), ""))


def _reasoning_markers(answer: str, prompt: str) -> tuple[str, str] | None:
    """Return the markers around the made-up reasoning in an answer, or None if the template did not write it."""
    before, _, after = answer.partition(THOUGHT)
    opening = before.strip()
    if not opening and ANSWER in after and (tag := re.search(rf"(?:{_TAG})[^<>]*\Z", prompt[-100:])):
        opening = tag[0].strip()
    between = after.partition(ANSWER)[0]
    closing = tag[0] if (tag := re.search(_TAG, between)) else between.strip()
    return (opening, closing) if opening and closing else None


def _lead(before: str) -> str:
    """Strip the text before an answer. White space after a word stays, so that `all` does not match `allocate`."""
    return before.lstrip() if before.rstrip()[-1:].isalnum() else before.strip()
