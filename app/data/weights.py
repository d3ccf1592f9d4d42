"""A record's or a message's weight, which scales its tokens in the loss."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from app.data.issues import DataIssue
from app.data.record import BadRecord
from app.data.sample import Sample
from app.data.sources.fields import cell_value, get
from app.data.sources.tracking import Tracked

# Within these, a product of two weights and a step's sum of them are ordinary fp32 numbers.
_LEAST, _GREATEST = 1e-9, 1e9


def as_weight(given: Any) -> float | None:
    """None if it is no number."""
    value = cell_value(given) if isinstance(given, str) else given
    if not isinstance(value, int | float):
        return None
    if value != 0 and not (_LEAST <= value <= _GREATEST and math.isfinite(value)):
        raise BadRecord(f"its weight is {given!r:.40}; that must be 0, or between {_LEAST:g} and {_GREATEST:g}")
    return float(value)


def record_weight(row: Tracked) -> float:
    given = get(row, "weight", "loss_weight", "sample_weight")
    if (weight := as_weight(given)) is not None:
        return weight
    row.issues[DataIssue.OTHER_WEIGHT] += given not in (None, "")
    return 1.0


def scaled(sample: Sample, weight: float) -> Sample:
    if weight == 1:
        return sample
    own = np.ones(len(sample), dtype=np.float32) if sample.weights is None else sample.weights
    return replace(sample, weights=own * np.float32(weight))
