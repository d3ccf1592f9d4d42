"""This module reads a row's fields, in any letter case, and tracks which of them a format has read."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from app.data.issues import Issues
from app.data.record import BadRecord, ImageSource
from app.data.sources.rows import Row, Spelt, parse_json

Fields = dict[str, Any]


def find(fields: Fields, *names: str) -> str | None:
    """Return the key of the first of these names that is present. An exact match wins over one in another case."""
    for name in names:
        if name in fields:
            return name
        for key in fields:
            if key.strip().lower() == name.lower():
                return key
    return None


def get(fields: Fields, *names: str) -> Any:
    """Return the first value under these names that is not null."""
    folded = None
    for name in names:
        if name not in fields:
            folded = folded or {key.strip().lower(): key for key in fields}
            name = folded.get(name.lower(), name)
        if name in fields and (value := fields[name]) is not None:
            return value
    return None


def find_column(fields: Fields, name: str) -> tuple[Fields, str] | None:
    """Return the object that holds a column, and its key there. A dotted name, as in `info.answers.0`, goes inside.

    A column whose own name has the dots, as in a flattened table, wins.
    """
    if (key := find(fields, name)) is not None:
        return fields, key
    outer, dot, rest = name.partition(".")
    if not dot or (key := find(fields, outer)) is None:
        return None
    inner = fields.nested(key) if isinstance(fields, Tracked) else _members(fields[key])
    return find_column(inner, rest)


def get_column(fields: Fields, *names: str) -> Any:
    """Return the first value under these names that is not null. The names may be dotted."""
    for name in names:
        if (found := find_column(fields, name)) is not None and (value := found[0][found[1]]) is not None:
            return value
    return None


def column_list(fields: Fields, nested: bool) -> list[str]:
    """List a row's columns for a message. With `nested`, an object is listed by the dotted names of its keys."""
    names = []
    for key, value in fields.items():
        inner = column_list(value, nested) if nested and isinstance(value, dict) else []
        names += [f"{key}.{name}" for name in inner] or [key]
    return names


def _members(value: Any) -> Fields:
    """Return what an object or a list holds, also if it was saved as JSON text. A list's keys are its indices."""
    if isinstance(value, str):
        with suppress(BadRecord):
            value = as_structure(value, "a cell")
    if isinstance(value, list):
        return {str(at): value[at] for at in range(-len(value), len(value))}
    return value if isinstance(value, dict) else {}


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, Spelt):
        return value.text
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return str(value)
    raise BadRecord(f"{what} should be text, and is {describe(value)}")


def cell_value(text: str) -> Any:
    """Return the number or boolean that a CSV cell spells, or else the cell's text."""
    try:
        return json.loads(text.lower().strip() or "null")
    except (ValueError, RecursionError):
        return text


def as_structure(value: Any, what: str) -> Any:
    """Return a list or object, parsing it if it was saved as a JSON string. A blank string gives None."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    return Row(0, {"value": parse_json(value, what)}).fields()["value"]  # with the same limit on nesting


def describe(value: Any) -> str:
    names = {dict: "an object", list: "a list", type(None): "null", str: "text", bool: "true or false"}
    return names.get(type(value)) or f"{value!r:.40}"


class Tracked(dict[str, Any]):
    """This dict is a row, or an object inside one. `level` is what messages call its keys, such as "column"."""

    def __init__(self, fields: Mapping[str, Any], level: str = "column", issues: Issues | None = None) -> None:
        super().__init__(fields)
        self.level = level
        self.issues = Issues() if issues is None else issues
        """All objects of a row share these issues, and a format may add to them."""
        self.images: list[ImageSource | None] = []
        """They also share this list of the distinct images in the messages' parts. None is a part that names none."""
        self.read: set[str] = set()
        self.passed_on: set[str] = set()
        """These keys go to the chat template, which may or may not read them."""
        self.prefix = ""
        """Inside a column, this is what comes before a key in its dotted name."""
        self._inner: list[Tracked] = []
        self._nested: dict[str, Fields] = {}

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return super().get(key, default)

    def pop(self, key: str, *default: Any) -> Any:
        self.read.add(key)
        return super().pop(key, *default)

    def inner(self, fields: Mapping[str, Any], level: str) -> "Tracked":
        """Wrap a nested object, so that its unread keys are reported too."""
        self._inner.append(Tracked(fields, level, self.issues))
        self._inner[-1].images = self.images
        return self._inner[-1]

    def nested(self, key: str) -> Fields:
        """Open a column for a dotted name. An object's other keys are reported, unless it was read whole before."""
        if key not in self._nested:
            was_read = key in self.read
            members = _members(self[key])
            if not was_read and not members:
                self.read.discard(key)
            elif not was_read and "-1" not in members:  # a list's other items are no columns
                members = self.inner(members, self.level)
                members.prefix = f"{self.prefix}{key}."
            self._nested[key] = members
        return self._nested[key]

    def unread(self) -> Iterator[tuple["Tracked", str, Any]]:
        """Yield each non-empty unread field with the object that has it, unless it only repeats text that was read."""
        if left := [(key, value) for key, value in self.items() if key not in self.read and _holds_something(value)]:
            texts = [value for key, value in self.items() if key in self.read and isinstance(value, str)]
            yield from ((self, key, value) for key, value in left if not (isinstance(value, str) and value in texts))
        for inner in self._inner:
            yield from inner.unread()


def _holds_something(value: Any) -> bool:
    return bool(value) if isinstance(value, str | list | dict) else value is not None
