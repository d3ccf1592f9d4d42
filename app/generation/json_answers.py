"""This module reads an answer as JSON, and compares it with the expected one as a whole and field by field."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from app.config.scores import detail_name
from app.data.sources.rows import MAX_DEPTH

INVALID = object()
"""This stands for an answer that is no JSON. None would be JSON's null."""

_FENCE = "```"
_LANGUAGE = re.compile(r"\A(?:json\w?|[A-Za-z]+(?=[ \t\r]*\n\s*\S))", re.IGNORECASE)


@dataclass(frozen=True)
class _Number:
    """A number is compared by its exact value. A plain Python number would equal `true` or `false`."""

    value: Decimal


def read_json(answer: str) -> Any:
    """Return the value of an answer that is JSON, or that has JSON in code fences. Fences that differ are no answer."""
    if (whole := _parse(answer)) is not INVALID or _FENCE not in answer:
        return whole
    inside = answer.partition(_FENCE)[2]
    # The widest block comes first, since a string in it may hold a fence of its own.
    if (widest := _parse_block(inside.rpartition(_FENCE)[0])) is not INVALID:
        return widest
    *closed, _ = inside.split(_FENCE)
    blocks = [block for block in closed[::2] if not _is_code(block)]
    values = list(map(_parse_block, blocks))
    is_whole = len(closed) % 2 == 1 and values
    return values[0] if is_whole and all(value == values[0] for value in values) else INVALID


def json_scores(expected: Any, generated: Any) -> dict[str, float]:
    """Score validity, the whole match, the share of right fields, and each expected field."""
    scores = {"json": float(generated == expected), "json_valid": float(generated is not INVALID)}
    wanted = dict(_fields(expected))
    given = dict(_fields(generated))
    right = {path: given.get(path, INVALID) == value for path, value in wanted.items()}
    scores["json_fields"] = sum(right.values()) / len(wanted.keys() | given.keys())
    for path in filter(None, right):
        name = detail_name("json_field", ".".join(path))
        scores[name] = min(scores.get(name, 1.0), float(right[path]))
    return scores


def _fields(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield the values in nested objects with their paths. A list is one value."""
    if isinstance(value, dict) and value:
        for key, inner in value.items():
            yield from _fields(inner, (*path, key))
    else:
        yield path, value


def _is_code(block: str) -> bool:
    language = _LANGUAGE.match(block)
    return language is not None and not language[0].lower().startswith("json")


def _parse_block(block: str) -> Any:
    return _parse(_LANGUAGE.sub("", block.strip("`")))


def _parse(text: str) -> Any:
    """Parse strict JSON, which has no NaN, no repeated key and a limited depth."""
    try:
        value = json.loads(
            text, parse_int=_number, parse_float=_number, parse_constant=_refuse, object_pairs_hook=_object
        )
    except (ValueError, ArithmeticError, RecursionError):
        return INVALID
    level = [value]
    for _ in range(MAX_DEPTH):
        groups = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        level = [child for group in groups for child in group]
    return INVALID if level else value


def _number(text: str) -> _Number:
    return _Number(Decimal(text))


def _refuse(text: str) -> None:
    raise ValueError(f"{text} is not JSON.")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError("A key is repeated.")
    return members
