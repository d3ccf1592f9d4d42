"""This module lays out a confusion matrix, for the report and for the terminal."""

from dataclasses import dataclass
from typing import NamedTuple

from app.report.confusion import ClassScores, Confusion

NO_LABEL = "(no label)"
_CLASSES_DRAWN = 24
_CLASSES_SAID = 20
_LABEL_CHARACTERS = 32
_MISTAKES_LISTED = 8


class Cell(NamedTuple):
    answers: int
    share: float
    """This is the cell's share of its row."""
    is_right: bool
    column: str


@dataclass(frozen=True)
class Matrix:
    columns: list[str]
    """The classes of the rows come first, and then any columns for other classes and for answers that are no label."""
    rows: dict[str, list[Cell]]
    left_out: int
    """This many classes have no row of their own."""


def lay_out(confusion: Confusion) -> Matrix:
    """Lay out the matrix. Of many classes, those that take part in the most mistakes get a row and a column."""
    classes = confusion.classes()
    drawn = sorted(sorted(range(len(classes)), key=lambda at: -_mistakes(classes[at]))[:_CLASSES_DRAWN])
    columns = [confusion.labels[at] for at in drawn]
    place: dict[int | None, int] = {at: column for column, at in enumerate(drawn)}
    if left_out := len(classes) - len(drawn):
        columns.append("(other classes)")
    if confusion.outside:
        place[None] = len(columns)
        columns.append(NO_LABEL)
    counts = {at: [0] * len(columns) for at in drawn}
    for expected, predicted, count in confusion.cells:
        if expected in counts:
            counts[expected][place.get(predicted, len(drawn))] += count
    rows = {}
    for at, row in counts.items():
        shares = [count / max(classes[at].expected, 1) for count in row]
        rows[confusion.labels[at]] = [
            Cell(row[to], shares[to], to == place[at], name) for to, name in enumerate(columns)
        ]
    return Matrix(columns, rows, left_out)


def class_table(confusions: dict[str, Confusion]) -> list[str]:
    """Return lines for the terminal, with each class's scores over all held-out records and the commonest mistakes."""
    if (confusion := confusions.get("")) is None:
        return []
    classes = sorted(confusion.classes(), key=lambda own: -_mistakes(own))
    table: list[tuple[str, ...]] = [("Class", "Expected", "Predicted", "Precision", "Recall")]
    table += [(short_label(own.label), *class_figures(own)[:4]) for own in classes[:_CLASSES_SAID]]
    width = max(len(row[0]) for row in table)
    lines = [f"  {label:{width}}" + "".join(f"{figure:>11}" for figure in figures) for label, *figures in table]
    if classes[_CLASSES_SAID:]:
        lines.append(f"  The report has {len(classes) - _CLASSES_SAID:,} more classes, which have fewer mistakes.")
    if mistakes := frequent_mistakes(confusion):
        lines += ["The most frequent mistakes:", *(f"  {text}" for text in mistakes)]
    if confusion.outside:
        lines += ["The most frequent answers that are no label:"]
        lines += [f"  {count:,} × {short_label(answer)}" for answer, count in confusion.outside]
    return lines


def class_figures(own: ClassScores) -> list[str]:
    """Return how often a class is expected and predicted, and its precision, recall and F1 where they are defined."""
    precision = f"{own.precision:.1%}" if own.predicted else "-"
    recall = f"{own.recall:.1%}" if own.expected else "-"
    return [f"{own.expected:,}", f"{own.predicted:,}", precision, recall, f"{own.f1:.1%}"]


def frequent_mistakes(confusion: Confusion) -> list[str]:
    mistakes = [(label, predicted, count) for label, predicted, count in confusion.mistakes() if predicted is not None]
    return [
        f"{count:,} × {short_label(label)} taken for {short_label(predicted)}"
        for label, predicted, count in mistakes[:_MISTAKES_LISTED]
    ]


def short_label(label: str) -> str:
    """Put a label on one line. A long one keeps both ends, since labels often begin alike."""
    line = " ".join(label.split())
    half = _LABEL_CHARACTERS // 2
    return line if len(line) <= _LABEL_CHARACTERS else f"{line[:half]}…{line[1 - half :]}"


def _mistakes(own: ClassScores) -> int:
    return own.expected + own.predicted - 2 * own.right
