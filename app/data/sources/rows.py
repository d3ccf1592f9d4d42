"""A row is one record as its source has it, within limits on its size and nesting."""

import json
from dataclasses import dataclass, field
from typing import Any

from app.data.issues import DataIssue
from app.data.record import BadRecord

MAX_CHARACTERS = 2**24
MAX_DEPTH = 64
_BATCH_ROWS = 1024
_BATCH_BYTES = 2**23
TOO_LARGE = f"the record is over the limit of {MAX_CHARACTERS:,} characters"
TOO_DEEP = f"the record nests deeper than the limit of {MAX_DEPTH} levels"


class Spelt(float):
    """A JSON number such as 1.50, which Python would print differently, keeps its spelling for use as text."""

    text: str


def _number(text: str) -> float:
    if repr(value := float(text)) == text:
        return value
    spelt = Spelt(value)
    spelt.text = text
    return spelt


JSON = json.JSONDecoder(parse_float=_number)


@dataclass(frozen=True)
class Row:
    """A JSON line stays unparsed text until `fields` is called."""

    line: int
    payload: Any
    is_json_text: bool = False
    warning: DataIssue | None = None
    """The file's reader sets this if the row looks suspect."""
    size: int = field(default=0, compare=False)
    """The row takes about this many bytes. It is 0 where the reader does not count them."""

    def fields(self) -> dict[str, Any]:
        if isinstance(self.payload, BadRecord):
            raise self.payload
        value = parse_json(self.payload, "the line") if self.is_json_text else self.payload
        if not isinstance(value, dict):
            raise BadRecord(f"a record is an object with named fields, not {json.dumps(value)[:40]}")
        _check_depth(value)
        return value


def parse_json(text: str, what: str) -> Any:
    try:
        return JSON.decode(text)
    except RecursionError:
        raise BadRecord(TOO_DEEP) from None
    except ValueError as error:
        cause = f"{error.msg} at column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        raise BadRecord(f"{what} is not valid JSON: {cause}") from None


def _check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH):
        groups = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for group in groups for child in group if isinstance(child, dict | list)]
        if not level:
            return
    raise BadRecord(TOO_DEEP)


def table_row(number: int, row: dict[str, Any]) -> Row:
    """Convert a row of an Arrow table, dropping the nulls that Arrow fills in for keys that only other rows have."""
    size = image_bytes = 0

    def without_nulls(value: Any) -> Any:
        nonlocal size, image_bytes
        if isinstance(value, dict):
            return {key: without_nulls(item) for key, item in value.items() if item is not None}
        size += len(value) if isinstance(value, str) else 1
        image_bytes += len(value) if isinstance(value, bytes) else 0
        return [without_nulls(item) for item in value] if isinstance(value, list) else value

    fields = without_nulls(row)
    return Row(number, BadRecord(TOO_LARGE) if size > MAX_CHARACTERS else fields, size=size + image_bytes)


def rows_at_once(table_bytes: int, table_rows: int) -> int:
    """Return how many rows of an Arrow table to convert together, which is few if they hold images."""
    return min(max(_BATCH_BYTES * table_rows // max(table_bytes, 1), 1), _BATCH_ROWS)
