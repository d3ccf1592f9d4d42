"""One record as its source has it, and the limits on its size."""

import json
from dataclasses import dataclass
from typing import Any

from app.data.issues import DataIssue
from app.data.record import BadRecord

MAX_CHARACTERS = 2**24
MAX_DEPTH = 64
TOO_LARGE = f"the record is over the limit of {MAX_CHARACTERS:,} characters"
TOO_DEEP = f"the record nests deeper than the limit of {MAX_DEPTH} levels"


class Spelt(float):
    """A JSON number that Python would write in another way, such as 1.50. As text, it is trained as it was written."""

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
    """One record as its file has it. A JSON line stays text until `fields` is called."""

    line: int
    payload: Any
    is_json_text: bool = False
    doubt: DataIssue | None = None
    """What the file's reader found suspect in it."""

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
    """A row of an Arrow table, which fills in a null for each key that only other rows have."""
    size = 0

    def without_nulls(value: Any) -> Any:
        nonlocal size
        if isinstance(value, dict):
            return {key: without_nulls(item) for key, item in value.items() if item is not None}
        size += len(value) if isinstance(value, str) else 1
        return [without_nulls(item) for item in value] if isinstance(value, list) else value

    fields = without_nulls(row)
    return Row(number, BadRecord(TOO_LARGE) if size > MAX_CHARACTERS else fields)
