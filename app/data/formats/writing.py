"""This module writes a conversation in OpenAI's form, which `dataset=chat` and servers both read."""

import json
from collections.abc import Sequence
from typing import Any

from app.config import Markers
from app.data.record import IMAGE_MARK, Message, ToolCall


def message_fields(message: Message, images: Sequence[dict[str, Any]] = (), for_server: bool = False) -> dict[str, Any]:
    """`images` has the part that stands for each of the conversation's images."""
    fields: dict[str, Any] = {"role": message.role, "content": message.content, **message.extra}
    if images and IMAGE_MARK.search(message.content):
        pieces = enumerate(IMAGE_MARK.split(message.content))  # texts alternate with the images' numbers
        fields["content"] = [images[int(p)] if at % 2 else {"type": "text", "text": p} for at, p in pieces if p]
    if message.reasoning:
        fields["reasoning_content"] = message.reasoning
    if message.tool_calls:
        fields["tool_calls"] = [_call_fields(call, for_server) for call in message.tool_calls]
    return fields


def _call_fields(call: ToolCall, for_server: bool) -> dict[str, Any]:
    arguments = json.dumps(call.arguments, ensure_ascii=False) if for_server else call.arguments
    fields = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
    return fields if call.id is None else {"id": call.id, **fields}


def inline_text(message: Message, markers: Markers) -> str:
    """Return an answer as one text, with its reasoning and its calls between their markers."""
    calls = (json.dumps({"name": c.name, "arguments": c.arguments}, ensure_ascii=False) for c in message.tool_calls)
    reasoning = message.reasoning and message.reasoning.join(markers.reasoning)
    return "\n".join(filter(None, [reasoning, message.content, *(call.join(markers.tool_call) for call in calls)]))
