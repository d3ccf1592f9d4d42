"""Keep the special tokens that a record spells as plain text, so that data cannot forge a turn."""

from dataclasses import dataclass, replace
from typing import Any

from app.config import Markers
from app.data.issues import DataIssue, Issues
from app.data.record import Conversation, Message, ToolCall
from app.data.tokenize.encoder import Encoder


@dataclass(frozen=True)
class Escaper:
    encoder: Encoder
    markers: Markers
    parse_special_tokens: bool
    media_tokens: frozenset[str] = frozenset()
    """These tokens stay text even with `parse_special_tokens`, since the model would expect an image in their place."""

    def text(self, text: str, issues: Issues, keep: frozenset[str] = frozenset()) -> str:
        self.encoder.require_text(text)
        if not self.parse_special_tokens:
            escaped = self.encoder.escape(text, keep)
        elif any(token in text for token in self.media_tokens):
            escaped = self.encoder.escape(text, frozenset(self.encoder.controls) - self.media_tokens)
        else:
            return text
        if escaped != text:
            issues[DataIssue.ESCAPED_MEDIA if self.parse_special_tokens else DataIssue.ESCAPED] = 1
        return escaped

    def answer(self, text: str, issues: Issues) -> str:
        """The model itself writes the markers of reasoning and of tool calls, so those stay tokens."""
        return self.text(text, issues, frozenset([*self.markers.reasoning, *self.markers.tool_call]))

    def conversation(self, conversation: Conversation, issues: Issues) -> Conversation:
        messages = tuple(self._message(message, issues) for message in conversation.messages)
        tools, variables = self._nested((conversation.tools, conversation.template_kwargs), issues)
        return replace(conversation, messages=messages, tools=tools, template_kwargs=variables)

    def _message(self, message: Message, issues: Issues) -> Message:
        content, (opening, closing) = message.content, self.markers.tool_response
        if message.role == "assistant":
            content = self.answer(content, issues)
        elif message.role == "user" and content.startswith(opening) and content.rstrip().endswith(closing):
            content = self.text(content, issues, frozenset([opening, closing]))  # a tool's result in a user's turn
        else:
            content = self.text(content, issues)
        calls = (ToolCall(*self._nested((call.name, call.arguments, call.id), issues)) for call in message.tool_calls)
        reasoning, extra = self._nested((message.reasoning, message.extra), issues)
        return replace(message, content=content, reasoning=reasoning, tool_calls=tuple(calls), extra=extra)

    def _nested(self, value: Any, issues: Issues) -> Any:
        if isinstance(value, dict):
            return {self._nested(key, issues): self._nested(item, issues) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(self._nested(item, issues) for item in value)
        return self.text(value, issues) if isinstance(value, str) else value
