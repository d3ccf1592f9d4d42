"""Messages and tools in the OpenAI and ShareGPT forms, read into `Message`s."""

import json
from dataclasses import replace
from typing import Any

from app.data.record import BadRecord, Message, ToolCall
from app.data.sources.fields import as_structure, as_text, describe, get

_CALL_ROLES = ("function_call", "tool_call")
_ROLES = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model", "bot", *_CALL_ROLES),
    "tool": ("tool", "function", "observation", "function_response", "tool_response", "ipython"),
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names}
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_WEIGHTS = ("weight", "loss", "loss_weight")
_KNOWN = {"role", "from", "content", "value", "tool_calls", "function_call", *_REASONING, *_WEIGHTS}


def read_messages(value: Any, what: str) -> list[Message]:
    value = as_structure(value, what)
    if isinstance(value, dict):
        value = [value]
    if not isinstance(value, list):
        raise BadRecord(f"{what} should be a list of messages, and is {describe(value)}")
    messages = []
    for number, fields in enumerate(value, start=1):
        try:
            messages.append(_message(fields))
        except BadRecord as error:
            raise BadRecord(f"message {number} of {what}: {error}") from None
    return messages


def as_messages(value: Any, role: str, what: str) -> list[Message]:
    """Text is one message in this role."""
    return read_messages(value, what) if isinstance(value, list | dict) else [Message(role, as_text(value, what))]


def read_tools(value: Any) -> tuple[dict[str, Any], ...]:
    """Definitions in the `{"type": "function", "function": …}` form, whichever they came in."""
    tools = as_structure(value, "the tool list") or []
    tools = [as_structure(tool, "a tool") for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRecord("each tool should be an object")
    return tuple(
        {"type": "function", "function": {k: v for k, v in tool.items() if (k, v) != ("type", "function")}}
        if "name" in tool and "function" not in tool
        else tool
        for tool in tools
    )


def link_results(messages: list[Message]) -> list[Message]:
    """Give calls and their results the ids and names that older formats lack and many templates require."""
    linked, waiting, made = [], [], 0
    for message in messages:
        if message.tool_calls:
            # Nine letters or digits, which the strictest templates insist on.
            waiting = [replace(c, id=c.id or f"call{made + n:05}") for n, c in enumerate(message.tool_calls)]
            made += len(waiting)
            message = replace(message, tool_calls=tuple(waiting))
        elif message.role == "tool" and waiting:
            call = next((call for call in waiting if call.id == message.extra.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            message = replace(message, extra={"tool_call_id": call.id, "name": call.name, **message.extra})
        linked.append(message)
    return linked


def _message(fields: Any) -> Message:
    if not isinstance(fields, dict):
        raise BadRecord(f"it should be an object with a role and content, and is {describe(fields)}")
    name = get(fields, "role", "from")
    if name is None:
        raise BadRecord(f"it has no `role` or `from`, only: {', '.join(fields)}")
    name = as_text(name, "its role").strip().lower()
    if name not in _ROLE_OF:
        raise BadRecord(f"its role '{name:.40}' is none of {', '.join(_ROLE_OF)}")
    role, content = _ROLE_OF[name], get(fields, "content", "value")
    calls = _calls(get(fields, "tool_calls", "function_call"))
    reasoning = as_text(get(fields, *_REASONING) or "", "its reasoning")
    extra = {key: item for key, item in fields.items() if key.strip().lower() not in _KNOWN and item is not None}

    if name in _CALL_ROLES:
        calls, content = calls + _calls(content), None
    elif role == "tool" and (isinstance(content, dict) or (isinstance(content, list) and not _is_parts(content))):
        content = json.dumps(content, ensure_ascii=False)
    elif isinstance(content, list):
        content, part_reasoning, part_calls = _parts(content)
        reasoning, calls = reasoning + part_reasoning, calls + part_calls
    if content is None and not calls and not reasoning and set(extra) - {"name", "tool_call_id"}:
        raise BadRecord(f"it has no `content` or `value`, only: {', '.join(fields)}")
    if role != "assistant" and (calls or reasoning):
        raise BadRecord(f"only an assistant has reasoning or tool calls, and its role is {name}")
    text = "" if content is None else as_text(content, "its content")
    return Message(role, text, reasoning, calls, _is_trained(fields), extra)


def _is_trained(fields: dict[str, Any]) -> bool:
    weights = [weight for name in _WEIGHTS if (weight := get(fields, name)) is not None]
    if any(weight not in (0, 1) for weight in weights):
        raise BadRecord(f"its weight is {weights[0]!r:.40}; a message is trained (1, true) or not (0, false)")
    return all(weights)


def _is_parts(content: list[Any]) -> bool:
    """Whether a tool's result is typed parts, rather than data that happens to be a list."""
    kinds = [str(part.get("type")) if isinstance(part, dict) else "" for part in content]
    return bool(kinds) and all(kind in _TEXT_PARTS or "image" in kind for kind in kinds)


def _parts(parts: list[Any]) -> tuple[str, str, tuple[ToolCall, ...]]:
    text, reasoning, calls = "", "", tuple[ToolCall, ...]()
    for part in parts:
        if not isinstance(part, dict):
            text += as_text(part, "a part of its content")
            continue
        kind = str(get(part, "type") or "text").lower()
        if kind in _TEXT_PARTS:
            text += as_text(get(part, "text", "value", "content"), "a text part")
        elif kind in _REASONING:
            reasoning += as_text(get(part, kind, "text", "value", "content"), "a reasoning part")
        elif kind in _CALL_ROLES:
            calls += _calls(get(part, kind, "value") or part)
        else:
            raise BadRecord(f"it has a part of type '{kind:.40}'; only text, reasoning and tool calls can be trained")
    return text, reasoning, calls


def _calls(value: Any) -> tuple[ToolCall, ...]:
    value = as_structure(value, "its tool call") or []
    calls = []
    for call in value if isinstance(value, list) else [value]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not get(function, "name"):
            raise BadRecord("a tool call should be an object with a `name`")
        name = as_text(get(function, "name"), "a tool call's name")
        arguments = as_structure(get(function, "arguments", "parameters"), f"the argument list of {name}")
        if not isinstance(arguments, dict | None):
            raise BadRecord(f"the arguments of {name} should be an object, and are {describe(arguments)}")
        call_id = get(call, "id")
        calls.append(ToolCall(name, arguments or {}, None if call_id is None else as_text(call_id, "a call's id")))
    return tuple(calls)
