"""An evaluator measures the model with its current weights, and returns named metrics."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from app.report.confusion import Confusion

RecordKey = tuple[str, int]
"""A record is identified by the name of its held-out set and its index in that set's corpus."""


@dataclass
class Evaluation:
    metrics: dict[str, float] = field(default_factory=dict)
    """The keys are the metrics' names in metrics.jsonl."""
    records: dict[RecordKey, dict[str, Any]] = field(default_factory=dict)
    """Each record has its own results, under their names in records.jsonl."""
    confusion: dict[str, Confusion] = field(default_factory=dict)
    """Each named set has its own matrix, and the empty name has that of all held-out records."""

    def add_classes(
        self, by_set: Mapping[str, Sequence[tuple[str, str]]], labels: Collection[str] | None = None
    ) -> None:
        """Add the confusion matrices and the metrics of each held-out set's pairs of expected and predicted labels."""
        everything = [pair for pairs in by_set.values() for pair in pairs]
        for name, pairs in ({"": everything} | {name: own for name, own in by_set.items() if name}).items():
            self.confusion[name] = Confusion.of(pairs, labels)
            suffix = f"/{name}" if name else ""
            self.metrics |= {f"eval_{score}{suffix}": value for score, value in self.confusion[name].scores().items()}


class Evaluator(Protocol):
    def __call__(self) -> Evaluation:
        """Every rank calls this, and gets the same metrics."""


def evaluate(evaluators: Iterable[Evaluator]) -> Evaluation:
    found = Evaluation()
    for own in (evaluator() for evaluator in evaluators):
        found.metrics |= own.metrics
        found.confusion |= own.confusion
        for key, results in own.records.items():
            found.records.setdefault(key, {}).update(results)
    return found


def pooled(by_set: Mapping[str, Any]) -> dict[str, Any]:
    """Return the sums over all held-out sets and those of each named set, keyed by the suffix of their metric names."""
    everything = {"": np.sum(list(by_set.values()), axis=0)} if by_set else {}
    return everything | {f"/{name}": sums for name, sums in by_set.items() if name}
