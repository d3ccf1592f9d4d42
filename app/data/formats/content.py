"""Read a message's content, which may be a list of parts: text, images, reasoning, tool calls and their results.

OpenAI and Anthropic give each part a `type`. Gemini and Bedrock put a part's value under a key that names its kind.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from app.data.formats.images import IMAGE_KEYS, IMAGE_PARTS, read_image_part
from app.data.formats.tools import read_call, read_calls
from app.data.record import BadRecord, Message, ToolCall
from app.data.sources.fields import Tracked, as_text, describe, get

REASONING_NAMES = ("reasoning_content", "reasoning", "thinking")
CALL_NAMES = ("function_call", "tool_call", "tool_use")
_TEXT_PARTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text")
_RESULT_KEYS = ("functionResponse", "function_response", "toolResult")
# A part that has only these keys is meant for the API, and holds nothing that a model reads.
_MARKS = ("cachePoint", "thought", "thoughtSignature", "thought_signature")


@dataclass
class Content:
    text: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    results: list[Message] = field(default_factory=list)
    """Anthropic, Gemini and Bedrock put tool results inside a user message."""


def content_of(message: Tracked) -> Any:
    """Return a message's text or parts, or None if it has neither. Gemini allows one part in place of a list."""
    if (value := get(message, "content", "value")) is not None:
        return value
    parts = get(message, "parts")
    return [parts] if isinstance(parts, dict) else parts


def holds_results(value: Any) -> bool:
    parts = [part for part in value if isinstance(part, dict)] if isinstance(value, list) else []
    return any(part.get("type") == "tool_result" or get(part, *_RESULT_KEYS) for part in parts)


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
    """Return a tool's result as text. The result may be text, typed parts, or data, which is written as JSON."""
    if isinstance(value, dict) or (isinstance(value, list) and not _is_parts(value)):
        return json.dumps(value, ensure_ascii=False)
    return read_content(value, owner).text


def _add_part(content: Content, part: Tracked) -> None:
    kind = str(get(part, "type") or "").lower()
    if not kind:
        _add_keyed_part(content, part)
    elif kind in _TEXT_PARTS:
        content.text += as_text(get(part, "text", "value", "content"), "a text part")
    elif kind in IMAGE_PARTS:
        content.text += read_image_part(part)
    elif kind in REASONING_NAMES:
        content.reasoning += read_content(get(part, kind, "text", "value", "content"), part, "a reasoning part").text
    elif kind in CALL_NAMES:
        nested = get(part, kind, "value")
        content.calls += read_calls(nested, part) if nested else (read_call(part),)
    elif kind == "tool_result":
        _add_result(content, result_text(get(part, "content"), part), get(part, "tool_use_id", "tool_call_id"))
    else:
        raise _untrainable(kind)


def _add_keyed_part(content: Content, part: Tracked) -> None:
    if (text := get(part, "text", "value", "content")) is not None:
        if get(part, "thought") is True:
            content.reasoning += as_text(text, "a reasoning part")
        else:
            content.text += as_text(text, "a text part")
    if has_image := get(part, *IMAGE_KEYS) is not None:
        content.text += read_image_part(part)
    keys = [key for key in _KEYED_PARTS if get(part, key) is not None]
    for key in keys:
        if not isinstance(value := get(part, key), dict):
            raise BadRecord(f"a part's `{key}` should be an object, and is {describe(value)}")
        _KEYED_PARTS[key](content, part.inner(value, part.level))
    if text is None and not keys and not has_image:
        filled = [key for key, value in part.items() if value is not None]
        if unknown := [key for key in filled if key not in _MARKS]:
            raise _untrainable(unknown[0])
        if not filled:
            raise BadRecord("a part of its content is empty or null")


def _add_call(content: Content, call: Tracked) -> None:
    content.calls += (read_call(call),)


def _add_result(content: Content, text: str, call_id: Any, name: Any = None) -> None:
    given = {"tool_call_id": call_id, "name": name}
    extra = {key: as_text(value, f"a result's {key}") for key, value in given.items() if value is not None}
    content.results.append(Message("tool", text, extra=extra))


def _add_gemini_result(content: Content, result: Tracked) -> None:
    _add_result(content, result_text(get(result, "response"), result), get(result, "id"), get(result, "name"))


def _add_bedrock_result(content: Content, result: Tracked) -> None:
    blocks, text = get(result, "content") or [], ""
    for block in blocks if isinstance(blocks, list) else [blocks]:
        if isinstance(block, dict) and block.get("json") is not None:
            text += json.dumps(block["json"], ensure_ascii=False)
        else:
            text += read_content([block], result, "a tool's result").text
    _add_result(content, text, get(result, "toolUseId"))


def _add_bedrock_reasoning(content: Content, block: Tracked) -> None:
    """`redactedContent` is encrypted, so it is left unread, and reported."""
    if (reasoning := get(block, "reasoningText")) is not None:
        content.reasoning += read_content([reasoning], block, "a reasoning part").text


def _add_bedrock_text(content: Content, block: Tracked) -> None:
    """Add the text that a guardrail's block or a block with citations wraps."""
    wrapped = get(block, "content", "text")
    if wrapped is None:
        raise _untrainable(next(iter(block), "guardContent"))
    content.text += read_content(wrapped if isinstance(wrapped, list) else [wrapped], block).text


_KEYED_PARTS: dict[str, Callable[[Content, Tracked], None]] = {
    "functionCall": _add_call,
    "function_call": _add_call,
    "functionResponse": _add_gemini_result,
    "function_response": _add_gemini_result,
    "toolUse": _add_call,
    "toolResult": _add_bedrock_result,
    "reasoningContent": _add_bedrock_reasoning,
    "guardContent": _add_bedrock_text,
    "citationsContent": _add_bedrock_text,
}


def _untrainable(kind: str) -> BadRecord:
    return BadRecord(
        f"it has a part of type '{kind:.40}'; only text, images, reasoning, tool calls and their results can be "
        "trained. To convert or remove it, set dataset.transform"
    )


def _is_parts(content: list[Any]) -> bool:
    """Tell whether a tool's result is a list of typed parts, rather than data that happens to be a list."""
    kinds = [str(part.get("type")) if isinstance(part, dict) else "" for part in content]
    return bool(kinds) and all(kind in _TEXT_PARTS or "image" in kind for kind in kinds)
