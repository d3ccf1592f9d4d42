"""This module computes a logged metric again from records, so that it can be taken over any choice of them."""

from collections.abc import Sequence

import numpy as np

from app.report.comparison.bootstrap import MacroF1, Mean, Statistic
from app.report.comparison.folders import Record

MACRO_F1 = "macro_f1"
# A metric is in records.jsonl under its own name, but for these.
_FIELDS = {"stop_rate": "stopped", MACRO_F1: "label"}


def statistic(name: str, records: Sequence[Record], of_objective: bool) -> Statistic:
    """Return a metric over these records. An objective's own metrics weigh the records as its loss does."""
    if name == MACRO_F1:
        return _macro_f1(records)
    scores = [scores_of(name, record) for record in records]
    weight = "supervised_tokens" if name == "token_accuracy" else "loss_weight" if of_objective else ""
    weights = np.array([record.get(weight, 1) for record in records], dtype=float)
    return Mean(weights * [sum(own) for own in scores], weights * [len(own) for own in scores])


def has(name: str, record: Record) -> bool:
    return bool(_answers(_FIELDS.get(name, name), record))


def scores_of(name: str, record: Record) -> list[float]:
    """Return a record's score, or that of each of its answers."""
    field = _FIELDS.get(name, name)
    return [float(answer[field]) for answer in _answers(field, record)]


def _answers(field: str, record: Record) -> list[Record]:
    """Return the parts of a record that have a field. A record may have several answers, and each counts."""
    answers = [answer for answer in record.get("answers", ()) if answer.get(field) is not None]
    return answers or [record] * (record.get(field) is not None)


def _macro_f1(records: Sequence[Record]) -> MacroF1:
    answers = [_answers("label", record) for record in records]
    labels = [None, *(answer.get(field) for own in answers for answer in own for field in ("label", "predicted"))]
    classes = {label: number for number, label in enumerate(dict.fromkeys(labels))}
    expected, predicted = np.zeros((2, len(records), max(map(len, answers))), dtype=np.int64)
    for row, own in enumerate(answers):
        expected[row, : len(own)] = [classes[answer["label"]] for answer in own]
        predicted[row, : len(own)] = [classes[answer.get("predicted")] for answer in own]
    return MacroF1(expected, predicted)
