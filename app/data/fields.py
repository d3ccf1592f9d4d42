"""This module reads what a record gives its samples beside their tokens: a weight, and an objective's named fields."""

import re
import unicodedata
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from app.config import Columns, DatasetConfig, DatasetKind
from app.data.issues import DataIssue
from app.data.record import BadRecord, NeedsSetting
from app.data.sample import Sample, SampleSpec
from app.data.sources.fields import Tracked, as_text, cell_value, describe, find, get, get_column

# Within these bounds, a product of two weights and a step's sum of them are ordinary fp32 numbers.
_LEAST, _GREATEST = 1e-9, 1e9
BARE_WEIGHT = "weight"
_LOSS_WEIGHTS = ("loss_weight", "sample_weight")
FIELD_TYPES = {float: "a number", int: "a whole number", bool: "true or false", str: "text"}
LABEL = "label"
LABEL_TYPES = {DatasetKind.feedback: bool, DatasetKind.labelled: str}
"""Each of these kinds of record has a field `label` of this type."""
_ANSWERS = {"yes": True, "no": False}
_LONGEST_CLASS = 200


def as_weight(given: Any) -> float | None:
    """Return the value as a loss weight, or None if it is not a number. Refuse a number that is out of range."""
    value = cell_value(given) if isinstance(given, str) else given
    if not isinstance(value, int | float):
        return None
    if value != 0 and not _LEAST <= value <= _GREATEST:
        raise BadRecord(f"its weight is {given!r:.40}; that must be 0, or between {_LEAST:g} and {_GREATEST:g}")
    return float(value)


def record_weight(row: Tracked, columns: Columns, objective_fields: Collection[str] = ()) -> float:
    """Return the record's loss weight. A record that lacks the named column may still have one of the usual two."""
    if columns.weight is False:
        get(row, BARE_WEIGHT)  # the user has asked to leave it out, so it needs no warning
        return 1.0
    if columns.weight is not None:
        return _weight_in(row, columns.weight, *_LOSS_WEIGHTS)
    if find(row, BARE_WEIGHT) is not None:
        used_otherwise = {name.lower() for name in (*vars(columns).values(), *objective_fields) if name}
        if BARE_WEIGHT not in used_otherwise and _is_flagged_out(row):
            return 0.0
    return _weight_in(row, *_LOSS_WEIGHTS)


def _weight_in(row: Tracked, *names: str) -> float:
    given = get_column(row, *names)
    if (weight := as_weight(given)) is not None:
        return weight
    row.issues[DataIssue.OTHER_WEIGHT] += given not in (None, "")
    return 1.0


def _is_flagged_out(row: Tracked) -> bool:
    """Read a bare `weight` as a flag of 0 or 1. Refuse any other number, which could as well be in kilograms."""
    given = get(row, BARE_WEIGHT)
    value = cell_value(given) if isinstance(given, str) else given
    if isinstance(value, int | float) and value not in (0, 1):
        raise NeedsSetting(
            f"the column `weight` holds {value}, which may or may not be meant to weigh the record's loss. "
            "To weigh by it, add dataset.columns.weight=weight. To leave it out, add dataset.columns.weight=false"
        )
    return _weight_in(row, BARE_WEIGHT) == 0


def read_fields(row: Tracked, spec: SampleSpec, config: DatasetConfig) -> dict[str, Any]:
    """Read the objective's fields from a row. A number or a boolean may be spelt as text, as it is in a CSV file."""
    found = {}
    for name, kind in spec.fields.items():
        is_label = name == LABEL and config.kind in LABEL_TYPES
        column = (is_label and config.columns.label) or name
        given = get_column(row, column)
        if given in (None, "") and name in spec.field_defaults:
            found[name] = spec.field_defaults[name]
        elif given is None:
            fix = ". Name its column with dataset.columns.label=NAME" if is_label else ""
            raise BadRecord(f"the record has no `{column}`, which the objective needs{fix}")
        elif kind is str:
            found[name] = class_name(given, column) if is_label else as_text(given, f"`{column}`")
        else:
            found[name] = _number(given, kind, column)
    return found


def _number(given: Any, kind: type, column: str) -> Any:
    value = cell_value(given) if isinstance(given, str) else given
    if kind is bool and isinstance(value, str):
        value = _ANSWERS.get(value.strip().lower())
    if isinstance(value, int | float) and abs(value) < 2**63 and kind(value) == value:
        return kind(value)
    shown = repr(given)[:40] if isinstance(given, str) else describe(given)
    spellings = " (or 1 or 0, yes or no)" if kind is bool else ""
    raise BadRecord(f"`{column}` should be {FIELD_TYPES[kind]}{spellings}, and is {shown}")


def class_name(given: Any, column: str) -> str:
    """Return a class as text, the same whether JSON, a CSV file or a spreadsheet spelt its number or boolean."""
    if isinstance(given, float) and not given.is_integer():
        raise BadRecord(f"`{column}` should name a class, by text or a whole number, and is {given}")
    name = (str(given) if isinstance(given, bool) else as_text(given, f"`{column}`")).strip()
    name = unicodedata.normalize("NFC", name)
    if not 0 < len(name) <= _LONGEST_CLASS:
        raise BadRecord(f"`{column}` should name a class in 1 to {_LONGEST_CLASS} characters, and has {len(name):,}")
    return name.lower() if name.lower() in ("true", "false") else re.sub(r"\A(-?\d+)\.0+\Z", r"\1", name)


def scaled(sample: Sample, weight: float) -> Sample:
    if weight == 1:
        return sample
    own = np.ones(len(sample), dtype=np.float32) if sample.weights is None else sample.weights
    return replace(sample, weights=own * np.float32(weight))
