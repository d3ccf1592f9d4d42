"""Reading a row's fields: names in any case, and values of the kinds that people save."""

import json
import math
from typing import Any

from app.data.record import BadRecord
from app.data.sources.rows import Row, Spelt, parse_json

Fields = dict[str, Any]


def find(fields: Fields, *names: str) -> str | None:
    """The key of the first of these names that is there. An exact match wins over one in another case."""
    for name in names:
        if name in fields:
            return name
        for key in fields:
            if key.strip().lower() == name.lower():
                return key
    return None


def get(fields: Fields, *names: str) -> Any:
    """The first value under these names that is not null."""
    folded = None
    for name in names:
        if name not in fields:
            folded = folded or {key.strip().lower(): key for key in fields}
            name = folded.get(name.lower(), name)
        if name in fields and (value := fields[name]) is not None:
            return value
    return None


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, Spelt):
        return value.text
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return str(value)
    raise BadRecord(f"{what} should be text, and is {describe(value)}")


def cell_value(text: str) -> Any:
    """The number or truth value that a CSV cell spells, or else its text."""
    try:
        return json.loads(text.lower().strip() or "null")
    except (ValueError, RecursionError):
        return text


def as_structure(value: Any, what: str) -> Any:
    """A list or object that may have been saved as a JSON string. An empty string is none."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    return Row(0, {"value": parse_json(value, what)}).fields()["value"]  # with the same limit on nesting


def describe(value: Any) -> str:
    names = {dict: "an object", list: "a list", type(None): "null", str: "text", bool: "true or false"}
    return names.get(type(value)) or f"{value!r:.40}"
