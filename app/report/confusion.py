"""A confusion matrix counts which class was predicted for which, and gives the scores that follow from that."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from app.config.scores import detail_name

_OUTSIDE_KEPT = 10
_OUTSIDE_CHARACTERS = 200


class ClassScores(NamedTuple):
    label: str
    expected: int
    predicted: int
    right: int

    @property
    def precision(self) -> float:
        """A class that is never predicted has a precision of 0."""
        return self.right / max(self.predicted, 1)

    @property
    def recall(self) -> float:
        return self.right / max(self.expected, 1)

    @property
    def f1(self) -> float:
        return 2 * self.right / (self.expected + self.predicted)


@dataclass(frozen=True)
class Confusion:
    labels: list[str]
    """These are the classes that were expected or predicted at least once."""
    cells: list[tuple[int, int | None, int]]
    """A cell has the indices of an expected and a predicted label, and a count. An answer may be no label."""
    outside: list[tuple[str, int]]
    """These are the most frequent answers that are no label, with their counts."""

    @classmethod
    def of(cls, pairs: Iterable[tuple[str, str]], labels: Iterable[str] | None = None) -> "Confusion":
        """Count pairs of an expected label and an answer. Without `labels`, every answer is a label."""
        counts = Counter(pairs)
        seen = {label for pair in counts for label in pair}
        known = seen if labels is None else seen.intersection(labels) | {expected for expected, _ in counts}
        place = {label: at for at, label in enumerate(sorted(known, key=_natural_order))}
        cells: Counter[tuple[int, int | None]] = Counter()
        outside: Counter[str] = Counter()
        for (expected, answer), count in counts.items():
            cells[place[expected], place.get(answer)] += count
            if answer not in place:
                outside[answer[:_OUTSIDE_CHARACTERS]] += count
        return cls(list(place), [(*cell, count) for cell, count in cells.items()], outside.most_common(_OUTSIDE_KEPT))

    @property
    def total(self) -> int:
        return sum(count for _, _, count in self.cells)

    @property
    def accuracy(self) -> float:
        return sum(own.right for own in self.classes()) / self.total

    @property
    def macro_f1(self) -> float:
        """An answer that is no label lowers its expected class's recall, and is no class of its own."""
        return fmean(own.f1 for own in self.classes())

    def classes(self) -> list[ClassScores]:
        expected: Counter[int] = Counter()
        predicted: Counter[int | None] = Counter()
        for row, column, count in self.cells:
            expected[row] += count
            predicted[column] += count
        right = {row: count for row, column, count in self.cells if row == column}
        return [
            ClassScores(label, expected[at], predicted[at], right.get(at, 0)) for at, label in enumerate(self.labels)
        ]

    def scores(self) -> dict[str, float]:
        """Return the scores under their names in metrics.jsonl, without `eval_`."""
        scores = {"accuracy": self.accuracy, "macro_f1": self.macro_f1}
        for own in self.classes():
            if own.expected:  # so that every evaluation of a run has the same names
                scores[detail_name("precision", own.label)] = own.precision
                scores[detail_name("recall", own.label)] = own.recall
        return scores

    def mistakes(self) -> list[tuple[str, str | None, int]]:
        """Return each expected label with a wrong prediction and its count, from the most frequent."""
        wrong = sorted((cell for cell in self.cells if cell[0] != cell[1]), key=lambda cell: (-cell[2], cell[0]))
        return [(self.labels[row], None if column is None else self.labels[column], n) for row, column, n in wrong]


def _natural_order(label: str) -> tuple[int, str, str]:
    """Sort whole numbers by value, and before other labels."""
    return (0, label.zfill(20), label) if label.isdecimal() else (1, label.casefold(), label)
