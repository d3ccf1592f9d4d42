"""Tool definitions and calls, as OpenAI, Anthropic and LangChain write them."""

from dataclasses import replace
from typing import Any

from app.data.record import BadRecord, Message, ToolCall
from app.data.sources.fields import as_structure, as_text, describe, get
from app.data.sources.tracking import Tracked


def read_tools(value: Any) -> tuple[dict[str, Any], ...]:
    """Definitions in the `{"type": "function", "function": …}` form, whichever they came in."""
    tools = as_structure(value, "the tool list") or []
    tools = [as_structure(tool, "a tool") for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRecord("each tool should be an object")
    return tuple(_wrapped(tool) if "name" in tool and "function" not in tool else tool for tool in tools)


def _wrapped(tool: dict[str, Any]) -> dict[str, Any]:
    renamed = {} if "parameters" in tool else {"input_schema": "parameters"}
    kept = ((key, value) for key, value in tool.items() if (key, value) != ("type", "function"))
    return {"type": "function", "function": {renamed.get(key, key): value for key, value in kept}}


def read_calls(value: Any, owner: Tracked) -> tuple[ToolCall, ...]:
    value = as_structure(value, "its tool call") or []
    calls = value if isinstance(value, list) else [value]
    if not all(isinstance(call, dict) for call in calls):
        raise BadRecord("a tool call should be an object with a `name`")
    return tuple(read_call(owner.inner(call, "tool call's key")) for call in calls)


def read_call(call: Tracked) -> ToolCall:
    get(call, "type")  # it says only that this is a call
    function = call.inner(call["function"], "tool call's key") if isinstance(call.get("function"), dict) else call
    if not get(function, "name"):
        raise BadRecord("a tool call should be an object with a `name`")
    name = as_text(get(function, "name"), "a tool call's name")
    given = get(function, "arguments", "parameters", "args", "input")
    arguments = as_structure(given, f"the argument list of {name}")
    if not isinstance(arguments, dict | None):
        raise BadRecord(f"the arguments of {name} should be an object, and are {describe(arguments)}")
    call_id = get(call, "call_id", "id")
    return ToolCall(name, arguments or {}, None if call_id is None else as_text(call_id, "a call's id"))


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
