"""The paired bootstrap draws the same records for both runs, so that how hard each record is cancels out."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

_RESAMPLES = 2000
_DRAWN_AT_ONCE = 500_000


class Statistic(Protocol):
    @property
    def by_record(self) -> Floats:
        """Return each record's own score, or NaN where it has none."""

    def __call__(self, drawn: Ints) -> Floats:
        """Return the metric for each row of `drawn`, which holds the indices of records."""


@dataclass(frozen=True)
class Mean:
    """Each record adds to a mean's sum and to its divisor, such as its summed loss and its number of tokens."""

    sums: Floats
    counts: Floats

    @property
    def by_record(self) -> Floats:
        return _ratio(self.sums, self.counts)

    def __call__(self, drawn: Ints) -> Floats:
        return _ratio(self.sums[drawn].sum(axis=1), self.counts[drawn].sum(axis=1))


@dataclass(frozen=True)
class MacroF1:
    """The mean is over the classes that are expected or predicted among the drawn records.

    Both arrays are [records, answers], and number the classes from 1. A 0 is no answer, or one that is no class.
    """

    expected: Ints
    predicted: Ints

    @property
    def by_record(self) -> Floats:
        return _ratio(self._right.sum(axis=1, dtype=float), (self.expected > 0).sum(axis=1, dtype=float))

    @property
    def _right(self) -> NDArray[np.bool_]:
        return (self.expected == self.predicted) & (self.expected > 0)

    def __call__(self, drawn: Ints) -> Floats:
        rows, width = len(drawn), int(max(self.expected.max(), self.predicted.max())) + 1

        def tally(classes: Ints) -> Ints:
            places = classes[drawn].reshape(rows, -1) + width * np.arange(rows)[:, None]
            return np.bincount(places.ravel(), minlength=rows * width).reshape(rows, width)[:, 1:]

        expected, predicted, right = map(tally, (self.expected, self.predicted, self.expected * self._right))
        occurrences = expected + predicted
        return (2 * right / np.maximum(occurrences, 1)).sum(axis=1) / (occurrences > 0).sum(axis=1)


def whole(statistic: Statistic) -> float:
    """Return the metric over all of its records."""
    return float(statistic(np.arange(len(statistic.by_record))[None])[0])


def paired_interval(baseline: Statistic, other: Statistic) -> tuple[float, float]:
    """Return the 95% interval of `other` less `baseline`, which need two or more records. It is the same each time."""
    records, generator = len(baseline.by_record), np.random.default_rng(0)
    rows, differences = max(_DRAWN_AT_ONCE // records, 1), []
    for done in range(0, _RESAMPLES, rows):
        drawn = generator.integers(records, size=(min(rows, _RESAMPLES - done), records))
        differences.append(other(drawn) - baseline(drawn))
    tail = _tail(records)
    low, high = np.nanquantile(np.concatenate(differences), [tail, 1 - tail])
    return float(low), float(high)


def _tail(records: int) -> float:
    """Return the share to cut from each end. Cutting 2.5% is too narrow for few records, as z is in place of t."""
    z, freedom = NormalDist().inv_cdf(0.975), records - 1
    t = z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
    return NormalDist().cdf(-t * math.sqrt(records / freedom))


def _ratio(sums: Floats, counts: Floats) -> Floats:
    return np.divide(sums, counts, out=np.full(len(sums), np.nan), where=counts > 0)
