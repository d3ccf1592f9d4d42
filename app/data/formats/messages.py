"""Read messages as OpenAI's two APIs, Anthropic, Gemini, Bedrock, LangChain, ms-swift and ShareGPT write them."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from app.data.fields import as_weight
from app.data.formats.content import (
    CALL_NAMES,
    REASONING_NAMES,
    Content,
    content_of,
    holds_results,
    read_content,
    result_text,
)
from app.data.formats.tools import read_call, read_calls
from app.data.issues import DataIssue
from app.data.record import BadRecord, Message
from app.data.sources.fields import Tracked, as_structure, as_text, cell_value, describe, find, get

_ROLES = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model", "bot", "ai", "reasoning", *CALL_NAMES),
    "tool": ("tool", "function", "observation", "function_response", "tool_response", "ipython"),
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names} | {"function_call_output": "tool"}
_WEIGHTS = ("weight", "loss_weight")
_TRAINS = ("loss", "train", "training", "trainable", "loss_mask", "step_loss_mask")
_SKIPS = ("masked",)
# These keys are never passed on to the template unchanged.
_OWN_KEYS = {"role", "from", "content", "value", "tool_calls", "function_call", *REASONING_NAMES}
_OTHER_FORMS = "To convert another form, set dataset.transform"
_JSON_MESSAGES = re.compile(r"""\s*\[\s*\{[^{}]*?["'](role|from)["']\s*:""")


def read_messages(value: Any, what: str, row: Tracked) -> list[Message]:
    value = as_structure(value, what)
    if isinstance(value, dict):
        value = [value]
    if not isinstance(value, list):
        raise BadRecord(f"{what} should be a list of messages, and is {describe(value)}")
    messages = []
    for number, fields in enumerate(value, start=1):
        try:
            if not isinstance(fields, dict):
                raise BadRecord(f"it should be an object with a role and content, and is {describe(fields)}")
            for entry in _entries(fields, is_first=number == 1):
                messages += _messages(row.inner(entry, "message's key"))
        except BadRecord as error:
            raise BadRecord(f"message {number} of {what}: {error}") from None
    return messages


def as_messages(value: Any, role: str, what: str, row: Tracked) -> list[Message]:
    """Read a list or an object as messages, and plain text as one message with the given role."""
    return read_messages(value, what, row) if isinstance(value, list | dict) else [Message(role, as_text(value, what))]


def from_cells(values: list[Any], row: Tracked) -> list[Any]:
    """Return a prompt and its answers, parsing any message lists that were saved as JSON text, as in a CSV file.

    After a plain-text prompt, an answer that looks like a message list stays text: the model may be meant to write it.
    """
    is_json = [isinstance(value, str) and _JSON_MESSAGES.match(value) is not None for value in values]
    if not any(is_json):
        return values
    prompt_is_text = isinstance(values[0], str) and not is_json[0]
    if not prompt_is_text:
        with suppress(BadRecord):
            return [as_structure(v, "a cell") if encoded else v for v, encoded in zip(values, is_json, strict=True)]
    row.issues[DataIssue.MESSAGES_AS_TEXT] = 1
    return values


def _entries(fields: dict[str, Any], is_first: bool) -> list[dict[str, Any]]:
    """Return the messages that one item of a conversation stands for, with the roles that its form implies."""
    if get(fields, "role", "from") is None:
        if "human" in fields and "assistant" in fields:  # ms-swift saves a whole exchange as one item
            others = {key: value for key, value in fields.items() if key not in ("human", "assistant")}
            answer = others | {"role": "assistant", "content": fields["assistant"]}
            return [{"role": "user", "content": fields["human"]}, answer]
        if "parts" in fields and (is_first or holds_results(fields["parts"])):  # Gemini may leave out the user's role
            return [fields | {"role": "user"}]
    return [_unwrapped(fields)]


def _unwrapped(fields: dict[str, Any]) -> dict[str, Any]:
    """Flatten LangChain's saved forms, which nest the message one level down and some of its fields two."""
    if "role" in fields:
        return fields
    if isinstance(fields.get("data"), dict) and "type" in fields:
        fields = fields["data"] | {key: value for key, value in fields.items() if key != "data"}
    elif "lc" in fields and isinstance(fields.get("kwargs"), dict) and isinstance(fields.get("id"), list):
        fields = fields["kwargs"] | {"type": "".join(map(str, fields["id"][-1:])).removesuffix("Message")}
    if isinstance(more := fields.get("additional_kwargs"), dict):
        fields = more | {k: v for k, v in fields.items() if k != "additional_kwargs" and (v or k not in more)}
    return fields


def _messages(fields: Tracked) -> list[Message]:
    """Read an entry as one message. Tool results in it become messages too, and an empty reasoning item gives none."""
    name = _role_name(fields)
    role, content = _ROLE_OF[name], _content(name, fields)
    # LangChain repeats the calls that the content has as parts.
    listed = read_calls(get(fields, "tool_calls", "function_call"), fields)
    calls = listed + tuple(call for call in content.calls if call.id is None or call not in listed)
    reasoning = read_content(get(fields, *REASONING_NAMES), fields, "its reasoning").text + content.reasoning
    weight = _weight(fields)
    trained, weight = weight > 0, weight or 1.0
    extra = {} if role != "tool" or (call_id := get(fields, "call_id")) is None else {"tool_call_id": call_id}
    get(fields, "tool_call_id")
    fields.passed_on = {
        key
        for key, value in fields.items()
        if (key not in fields.read or key == "tool_call_id") and key.strip().lower() not in _OWN_KEYS
        if value is not None
    }
    extra |= {key: value for key, value in fields.items() if key in fields.passed_on}

    if name == "reasoning" and not reasoning:
        return []
    lacks_content = content_of(fields) is None and not (content.text or calls or reasoning)
    if lacks_content and "candidates" in extra:
        raise BadRecord("its `candidates` are read only as a pair's last message. Add dataset=preference objective=dpo")
    if lacks_content and set(extra) - {"name", "tool_call_id", "id", "status"}:
        raise BadRecord(f"it has no `content` or `value`, only: {', '.join(fields):.200}. {_OTHER_FORMS}")
    if role != "assistant" and (calls or reasoning):
        raise BadRecord(f"only an assistant has reasoning or tool calls, and its role is {name}")
    if role == "assistant" and content.results:
        raise BadRecord(f"an assistant's message cannot hold a tool's result. {_OTHER_FORMS}")
    results = [replace(result, trained=trained) for result in content.results]
    if results and not content.text:
        return results
    return [*results, Message(role, content.text, reasoning, calls, trained, extra, weight)]


def _role_name(fields: Tracked) -> str:
    given = get(fields, "role", "from")
    if given is None and str(get(fields, "type")).lower() not in _ROLE_OF:
        raise BadRecord(f"it has no `role` or `from`, only: {', '.join(fields):.200}. {_OTHER_FORMS}")
    name = as_text(get(fields, "type") if given is None else given, "its role").strip().lower()
    if name not in _ROLE_OF:
        raise BadRecord(f"its role '{name:.40}' is none of {', '.join(_ROLE_OF)}. {_OTHER_FORMS}")
    return name


def _content(name: str, fields: Tracked) -> Content:
    value = content_of(fields)
    if name in CALL_NAMES:
        is_the_call = value is None and find(fields, "name") is not None and not get(fields, "tool_calls")
        return Content(calls=(read_call(fields),) if is_the_call else read_calls(value, fields))
    if name == "reasoning":
        parts = value or get(fields, "summary") or []
        texts = (read_content([part], fields).text for part in (parts if isinstance(parts, list) else [parts]))
        return Content(reasoning="\n\n".join(texts))
    if _ROLE_OF[name] == "tool" and not holds_results(value):
        return Content(result_text(get(fields, "output") if value is None else value, fields))
    return read_content(value, fields)


def _weight(fields: Tracked) -> float:
    """Return the message's loss weight, which is 0 if the message is not trained."""
    weight = 1.0
    for key in fields:
        name = key.strip().lower()
        if name not in (*_WEIGHTS, *_TRAINS, *_SKIPS) or (value := fields[key]) is None:
            continue
        flag = cell_value(value) if isinstance(value, str) else value
        if name in _WEIGHTS and (factor := as_weight(value)) is not None:
            weight *= factor
        elif flag not in (0, 1):
            allowed = "a number" if name in _WEIGHTS else "1 or 0, true or false"
            raise BadRecord(f"its {name} is {value!r:.40}; that must be {allowed}")
        elif bool(flag) == (name in _SKIPS):
            weight = 0.0
    return weight
