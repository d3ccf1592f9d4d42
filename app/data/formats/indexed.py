"""Read `dataset=indexed` rows, which hold token ids and, optionally, labels and an attention mask."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from app.config import DatasetConfig
from app.data.formats.columns import optional, required
from app.data.record import BadRecord, Record, Tokens
from app.data.sources.fields import Fields, as_structure, get


def read(fields: Fields, config: DatasetConfig) -> Record:
    ids = _integers(required(fields, "input_ids", config), "input_ids")
    labels = required(fields, "labels", config) if config.columns.labels else optional(fields, "labels", config)
    if labels is not None:
        labels = _integers(labels, "labels")
        if len(labels) != len(ids):
            raise BadRecord(f"it has {len(ids):,} input_ids and {len(labels):,} labels")
    attention_mask = get(fields, "attention_mask")
    if attention_mask is None:
        return Tokens(ids, labels)
    real = _integers(attention_mask, "attention_mask") != 0
    if len(real) != len(ids):
        raise BadRecord(f"it has {len(ids):,} input_ids and an attention_mask of {len(real):,}")
    return Tokens(ids[real], None if labels is None else labels[real])


def _integers(value: Any, name: str) -> NDArray[Any]:
    value = as_structure(value, f"`{name}`")
    if isinstance(value, np.ndarray):
        return value
    if not isinstance(value, list) or not all(map(_is_whole_number, value)):
        raise BadRecord(f"`{name}` should be a list of whole numbers")
    return np.array(value, dtype=np.int64)


def _is_whole_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 2**53 and value % 1 == 0
