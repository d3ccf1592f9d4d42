"""Messages as OpenAI's two APIs, Anthropic, LangChain and ShareGPT write them, read into `Message`s."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from app.data.formats.content import CALL_NAMES, REASONING_NAMES, Content, read_content, result_text
from app.data.formats.tools import read_call, read_calls
from app.data.issues import DataIssue
from app.data.record import BadRecord, Message
from app.data.sources.fields import as_structure, as_text, cell_value, describe, find, get
from app.data.sources.tracking import Tracked
from app.data.weights import as_weight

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
# These never reach the template as they are.
_OWN_KEYS = {"role", "from", "content", "value", "tool_calls", "function_call", *REASONING_NAMES}
_OTHER_FORMS = "To convert another form, set dataset.transform"
_SPELT_MESSAGES = re.compile(r"""\s*\[\s*\{[^{}]*?["'](role|from)["']\s*:""")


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
            messages += _messages(row.inner(_unwrapped(fields), "message's key"))
        except BadRecord as error:
            raise BadRecord(f"message {number} of {what}: {error}") from None
    return messages


def as_messages(value: Any, role: str, what: str, row: Tracked) -> list[Message]:
    """Text is one message in this role."""
    return read_messages(value, what, row) if isinstance(value, list | dict) else [Message(role, as_text(value, what))]


def from_cells(values: list[Any], row: Tracked) -> list[Any]:
    """A prompt and its answers, with any lists of messages that were saved as JSON text, as in a CSV file.

    An answer alone that looks like one may be the text that the model should write, so then it stays text.
    """
    spelt = [isinstance(value, str) and _SPELT_MESSAGES.match(value) is not None for value in values]
    if not any(spelt):
        return values
    prompt_is_text = isinstance(values[0], str) and not spelt[0]
    if not prompt_is_text:
        with suppress(BadRecord):
            return [as_structure(v, "a cell") if is_spelt else v for v, is_spelt in zip(values, spelt, strict=True)]
    row.issues[DataIssue.MESSAGES_AS_TEXT] = 1
    return values


def _unwrapped(fields: dict[str, Any]) -> dict[str, Any]:
    """LangChain's saved forms have the message one level down, and some of its fields one further."""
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
    """One, unless it holds tool results or is an empty reasoning item."""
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
    lacks_content = get(fields, "content", "value") is None and not (content.text or calls or reasoning)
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
    value = get(fields, "content", "value")
    if name in CALL_NAMES:
        is_the_call = value is None and find(fields, "name") is not None and not get(fields, "tool_calls")
        return Content(calls=(read_call(fields),) if is_the_call else read_calls(value, fields))
    if name == "reasoning":
        parts = value or get(fields, "summary") or []
        texts = (read_content([part], fields).text for part in (parts if isinstance(parts, list) else [parts]))
        return Content(reasoning="\n\n".join(texts))
    if _ROLE_OF[name] == "tool" and not _holds_results(value):
        return Content(result_text(get(fields, "output") if value is None else value, fields))
    return read_content(value, fields)


def _holds_results(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(p, dict) and p.get("type") == "tool_result" for p in value)


def _weight(fields: Tracked) -> float:
    """0 for a message that is not trained."""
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
