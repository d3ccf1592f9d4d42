"""Recognise a whole table that was saved as one JSON object, and so reads as a single bad record."""

from collections.abc import Callable, Iterator
from typing import Any

from app.data.record import BadRecord
from app.data.sources.fields import Fields

_AS_LINES = "Save it as JSONL, with one record a line"


def misshapen(fields: Fields, read: Callable[[Fields], object]) -> str | None:
    """Say what is wrong with the file if `fields`, taken as a table, has a first record that `read` accepts."""
    for first_record, problem in _readings(fields):
        try:
            read(first_record)
        except BadRecord:
            continue
        return problem
    return None


def _readings(fields: Fields) -> Iterator[tuple[Fields, str]]:
    values = list(fields.values())
    for key, value in fields.items():
        if isinstance(value, list) and isinstance(first := _first(value), dict) and "role" not in first:
            problem = f"the records are wrapped in an object, under `{key:.60}`. Save that list alone"
            yield first, f"{problem}, or return it from a dataset.transform"
    if values and all(_is_column(value) and len(value) == len(values[0]) for value in values):
        columns = {key: _first(value) for key, value in fields.items()}
        yield columns, f"the object holds columns, each with the values of all records. {_AS_LINES}"
    if values and all(isinstance(value, dict) for value in values):
        yield values[0], f"the object holds many records, each under a key of its own. {_AS_LINES}"
    names, cells = fields.get("columns"), _first(fields.get("data"))
    if isinstance(names, list) and isinstance(cells, list):
        row = dict(zip(map(str, names), cells, strict=False))
        yield row, f"the object holds a table, as `columns` and `data`. {_AS_LINES}"


def _is_column(value: Any) -> bool:
    """Tell whether a value is a column: a list that is not of messages, or pandas' object keyed by row number."""
    if isinstance(value, dict):
        return bool(value) and all(key.isdecimal() for key in value)
    return isinstance(value, list) and bool(value) and not isinstance(value[0], dict)


def _first(value: Any) -> Any:
    return next(iter(value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()), None)
