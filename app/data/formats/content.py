"""A message's content, which may be a list of typed parts: text, reasoning, tool calls and their results."""

import json
from dataclasses import dataclass, field
from typing import Any

from app.data.formats.tools import read_call, read_calls
from app.data.record import BadRecord, Message, ToolCall
from app.data.sources.fields import as_text, get
from app.data.sources.tracking import Tracked

REASONING_NAMES = ("reasoning_content", "reasoning", "thinking")
CALL_NAMES = ("function_call", "tool_call", "tool_use")
_TEXT_PARTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text")


@dataclass
class Content:
    text: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    results: list[Message] = field(default_factory=list)
    """Anthropic's form puts them in a user's message."""


def read_content(value: Any, owner: Tracked, what: str = "its content") -> Content:
    if not isinstance(value, list):
        return Content("" if value is None else as_text(value, what))
    content = Content()
    for part in value:
        if isinstance(part, dict):
            _add_part(content, owner.inner(part, "content part's key"))
        else:
            content.text += as_text(part, f"a part of {what}")
    return content


def result_text(value: Any, owner: Tracked) -> str:
    """A tool's result: text, typed parts, or data, which becomes JSON."""
    if isinstance(value, dict) or (isinstance(value, list) and not _is_parts(value)):
        return json.dumps(value, ensure_ascii=False)
    return read_content(value, owner).text


def _add_part(content: Content, part: Tracked) -> None:
    kind = str(get(part, "type") or "text").lower()
    if kind in _TEXT_PARTS:
        content.text += as_text(get(part, "text", "value", "content"), "a text part")
    elif kind in REASONING_NAMES:
        content.reasoning += read_content(get(part, kind, "text", "value", "content"), part, "a reasoning part").text
    elif kind in CALL_NAMES:
        nested = get(part, kind, "value")
        content.calls += read_calls(nested, part) if nested else (read_call(part),)
    elif kind == "tool_result":
        call_id = get(part, "tool_use_id", "tool_call_id")
        extra = {} if call_id is None else {"tool_call_id": as_text(call_id, "a result's id")}
        content.results.append(Message("tool", result_text(get(part, "content"), part), extra=extra))
    else:
        raise BadRecord(
            f"it has a part of type '{kind:.40}'; only text, reasoning, tool calls and their results can be trained. "
            "To convert or remove it, set dataset.transform"
        )


def _is_parts(content: list[Any]) -> bool:
    """Whether a tool's result is typed parts, rather than data that happens to be a list."""
    kinds = [str(part.get("type")) if isinstance(part, dict) else "" for part in content]
    return bool(kinds) and all(kind in _TEXT_PARTS or "image" in kind for kind in kinds)
