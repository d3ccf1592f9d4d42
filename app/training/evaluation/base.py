"""What an evaluator is: something that measures the model as it now is, and returns named metrics."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

RecordKey = tuple[str, int]
"""A held-out set's name, and a record's index in its corpus."""


@dataclass
class Evaluation:
    metrics: dict[str, float] = field(default_factory=dict)
    """By their names in metrics.jsonl."""
    records: dict[RecordKey, dict[str, Any]] = field(default_factory=dict)
    """Each record's own results, by their names in records.jsonl."""


class Evaluator(Protocol):
    def __call__(self) -> Evaluation:
        """Every rank calls this, and gets the same metrics."""


def evaluate(evaluators: Iterable[Evaluator]) -> Evaluation:
    found = Evaluation()
    for own in (evaluator() for evaluator in evaluators):
        found.metrics |= own.metrics
        for key, results in own.records.items():
            found.records.setdefault(key, {}).update(results)
    return found


def pooled(by_set: Mapping[str, Any]) -> dict[str, Any]:
    """From each set's sums: those of all sets together and of each that has a name, by the suffix of their metrics."""
    everything = {"": np.sum(list(by_set.values()), axis=0)} if by_set else {}
    return everything | {f"/{name}": sums for name, sums in by_set.items() if name}
