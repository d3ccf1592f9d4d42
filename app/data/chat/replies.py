"""Takes a generated answer apart, by the chat template's own syntax: its reasoning, its text and its tool calls."""

from dataclasses import replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from app.config import DatasetConfig
from app.data.chat.calls import NAMED_PROBE_CALL, PROBE_CALL, PROBE_TOOL, CallSyntax
from app.data.chat.conversation import ChatTokenizer
from app.data.chat.probe import ANSWER, FIRST_QUESTION, THOUGHT
from app.data.chat.template import template_text
from app.data.issues import Issues
from app.data.record import BadRecord, Conversation, Message
from app.data.tokenize.encoder import Encoder


class ReplyReader:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, config: DatasetConfig, stop_ids: list[int]) -> None:
        markers = config.markers
        self._tokenizer, self._template = tokenizer, template_text(tokenizer.chat_template)
        encoder = Encoder(tokenizer, self._template, [*markers.reasoning, *markers.tool_call, *markers.tool_response])
        self._chat = ChatTokenizer(tokenizer, encoder, config, stop_ids)
        self._opening, closing = markers.reasoning

        plain = Message("assistant", ANSWER)
        self._lead, _, self._tail = (part.strip() for part in self._written(plain).partition(ANSWER))
        own_closing = self._written(replace(plain, reasoning=THOUGHT)).partition(THOUGHT)[2].rpartition(ANSWER)[0]
        self._closings = [marker for marker in (own_closing.strip(), closing) if marker]

        calls = (Message("assistant", tool_calls=(call,)) for call in (PROBE_CALL, NAMED_PROBE_CALL))
        called = [self._after_reasoning(self._written(message, (PROBE_TOOL,))) for message in calls]
        self.calls = (
            next(filter(None, map(CallSyntax.of, called)), None)
            if any(called)
            else CallSyntax.between(markers.tool_call[0])
        )
        """None if the template writes calls in a way that cannot be read back."""

    def text(self, reply: str, prompt: str = "") -> str:
        """Without its reasoning, or what the template puts around the text. Unended reasoning leaves nothing."""
        rest = self._after_reasoning(reply).strip()
        if rest == reply.strip() and (prompt.rstrip().endswith(self._opening) or rest.startswith(self._opening)):
            return ""
        return rest.removeprefix(self._lead).removesuffix(self._tail).strip()

    def tool_calls(self, reply: str) -> list[tuple[str, object]]:
        assert self.calls is not None
        return [(call.name, call.arguments) for call in self.calls.read(self._after_reasoning(reply))]

    def _after_reasoning(self, reply: str) -> str:
        return next((reply.partition(closing)[2] for closing in self._closings if closing in reply), reply)

    def _written(self, message: Message, tools: tuple[dict[str, Any], ...] = ()) -> str:
        """The template's answer to a made-up question, without its stop token. Empty if it has none."""
        if not self._template:
            return ""
        try:
            writer = self._chat.writer(Conversation((FIRST_QUESTION, message), tools), Issues())
            answer = writer.write([FIRST_QUESTION], message, writer.render([FIRST_QUESTION], prompt=True), Issues())
        except BadRecord:
            return ""
        return "" if answer is None else answer.text.removesuffix(answer.stop or "")
