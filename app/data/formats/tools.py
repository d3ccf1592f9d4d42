"""Read tool definitions and tool calls, as OpenAI, Anthropic, Gemini, Bedrock and LangChain write them."""

from dataclasses import replace
from typing import Any

from app.data.record import BadRecord, Message, ToolCall
from app.data.sources.fields import Tracked, as_structure, as_text, describe, get

_HOSTED_TOOLS = (
    *("googleSearch", "google_search", "googleSearchRetrieval", "google_search_retrieval", "retrieval"),
    *("codeExecution", "code_execution", "urlContext", "url_context", "systemTool"),
)


def read_tools(value: Any) -> tuple[dict[str, Any], ...]:
    """Return the tool definitions in the `{"type": "function", "function": …}` form, whichever form they came in."""
    tools = as_structure(value, "the tool list") or []
    if isinstance(tools, dict) and isinstance(tools.get("tools"), list):  # Bedrock's whole `toolConfig`
        tools = tools["tools"]
    tools = [tool for entry in _objects(tools) for tool in _declared(entry)]
    return tuple(_wrapped(tool) if "name" in tool and "function" not in tool else tool for tool in tools)


def _objects(value: Any) -> list[dict[str, Any]]:
    tools = [as_structure(tool, "a tool") for tool in (value if isinstance(value, list) else [value])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRecord("each tool should be an object")
    return tools


def _declared(entry: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the tools in one entry of a tool list. Gemini's entries hold several, and Bedrock's one or none."""
    if "name" in entry or "function" in entry or "type" in entry:
        return [entry]
    tools = []
    for key, value in entry.items():
        if value is None or key == "cachePoint":
            continue
        if key in ("functionDeclarations", "function_declarations"):
            tools += [_from_gemini(declaration) for declaration in _objects(value)]
        elif key == "toolSpec":
            tools += [_from_bedrock(spec) for spec in _objects(value)]
        elif key in _HOSTED_TOOLS or tools:
            raise BadRecord(
                f"its tool `{key:.40}` runs inside its maker's API, and has no definition that a chat template could "
                "write. To remove it, set dataset.transform"
            )
        else:
            return [entry]
    return tools


def _from_gemini(declaration: dict[str, Any]) -> dict[str, Any]:
    names = dict.fromkeys(("parametersJsonSchema", "parameters_json_schema"), "parameters")
    return {
        names.get(key, key): _json_schema(value) if key in ("parameters", "response") else value
        for key, value in declaration.items()
        if value is not None
    }


def _json_schema(schema: Any) -> Any:
    """Convert Gemini's schema, which spells types in capitals, to the JSON Schema that chat templates expect."""
    if isinstance(schema, list):
        return [_json_schema(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    converted: dict[str, Any] = {}
    for key, value in schema.items():
        if key == "type" and isinstance(value, str):
            converted[key] = value.lower()
        elif key == "properties" and isinstance(value, dict):
            converted[key] = {name: _json_schema(inner) for name, inner in value.items()}
        elif key in ("anyOf", "any_of"):
            converted["anyOf"] = _json_schema(value)
        else:
            converted[key] = _json_schema(value) if key == "items" else value
    return {key: value for key, value in converted.items() if value is not None}


def _from_bedrock(spec: dict[str, Any]) -> dict[str, Any]:
    tool = {key: value for key, value in spec.items() if key != "inputSchema" and value is not None}
    if (schema := spec.get("inputSchema")) is not None:
        schema = schema.get("json", schema) if isinstance(schema, dict) else schema
        tool["parameters"] = as_structure(schema, "a tool's `inputSchema`")
    return tool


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
    call_id = get(call, "call_id", "id", "toolUseId")
    return ToolCall(name, arguments or {}, None if call_id is None else as_text(call_id, "a call's id"))


def link_results(messages: list[Message]) -> list[Message]:
    """Give calls and their results the ids and names that older formats lack and many templates require."""
    linked, waiting, made = [], [], 0
    for message in messages:
        if message.tool_calls:
            # A generated id has nine letters or digits, which the strictest templates insist on.
            waiting = [replace(c, id=c.id or f"call{made + n:05}") for n, c in enumerate(message.tool_calls)]
            made += len(waiting)
            message = replace(message, tool_calls=tuple(waiting))
        elif message.role == "tool" and waiting:
            by_id = [call for call in waiting if call.id == message.extra.get("tool_call_id")]
            by_name = [call for call in waiting if call.name == message.extra.get("name")]
            call = (by_id or by_name or waiting)[0]
            waiting.remove(call)
            message = replace(message, extra={"tool_call_id": call.id, "name": call.name, **message.extra})
        linked.append(message)
    return linked
