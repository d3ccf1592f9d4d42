"""This module compares one run with the baseline, metric by metric, on the held-out records that the two share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np
from numpy.typing import NDArray

from app.config import Config
from app.config.monitor import Monitor
from app.config.scores import is_detail
from app.report.comparison.bootstrap import Floats, paired_interval, whole
from app.report.comparison.comparability import Shared, notes_on_pair, obstacle
from app.report.comparison.folders import Record, Run, name_of
from app.report.comparison.measures import MACRO_F1, has, scores_of, statistic
from app.report.results import task_keys, title_of

# Five changes all fall the same way by chance once in 16 times, so no fewer than six can be told from noise.
_LEAST_CHANGES = 6
_ROUNDING = 1e-5

Scores = list[tuple[int, float, float]]
"""Each entry has a record's place in `Pair.shared`, the baseline's score and the other run's."""


class Verdict(StrEnum):
    better = "better"
    worse = "worse"
    rose = "higher"
    fell = "lower"
    noise = "within noise"
    few = "too few changes"
    same = "same"
    unpaired = "no interval"
    alone = "in one run only"
    incomparable = "not comparable"


@dataclass(frozen=True)
class Difference:
    run: str
    metric: str
    """This is the metric's key in metrics.jsonl."""
    baseline: float | None
    value: float | None
    verdict: Verdict
    interval: tuple[float, float] | None = None
    """This is the 95% interval of `difference`."""
    records: int | None = None
    """Both values are over this many shared records. With None, they are as each run logged them."""

    @property
    def difference(self) -> float | None:
        if self.verdict is Verdict.incomparable or self.value is None or self.baseline is None:
            return None
        return self.value - self.baseline


@dataclass(frozen=True)
class Changes:
    metric: str
    has_direction: bool
    """If it is not known which way is better, a gain is a rise."""
    groups: dict[str, Scores]
    """The records that gained, those that lost and the unchanged ones are under their titles, in that order."""


@dataclass
class Pair:
    baseline: Run
    other: Run
    shared: Shared
    notes: list[str]
    differences: list[Difference] = field(default_factory=list)
    changes: list[Changes] = field(default_factory=list)

    def title(self, key: str) -> str:
        return title_of(key, self.config_of(key))

    def config_of(self, key: str) -> Config:
        """Return the settings of a run that has measured a metric."""
        return (self.baseline if key in self.baseline.logged else self.other).config


def compare_pair(baseline: Run, other: Run, monitor: Monitor | None = None) -> Pair:
    """The metric of a `monitor` comes first, and has its direction."""
    shared = [(record, other.records[key]) for key, record in baseline.records.items() if key in other.records]
    pair = Pair(baseline, other, shared, notes_on_pair(baseline, other, shared))
    obstacles: dict[str, list[str]] = {}
    for key in _keys(pair, monitor):
        values = baseline.logged.get(key), other.logged.get(key)
        if None in values:
            pair.differences.append(Difference(other.name, key, *values, Verdict.alone))
            continue
        reason = _obstacle(key, pair)
        paired = None if reason else _paired(key, pair, monitor)
        verdict = Verdict.incomparable if reason else Verdict.unpaired
        pair.differences.append(paired or Difference(other.name, key, *values, verdict))
        if reason:
            obstacles.setdefault(reason, []).append(pair.title(key))
    if shared or not (baseline.records and other.records):  # otherwise a note says already that nothing is shared
        pair.notes += [f"Not comparable, because {reason}: {', '.join(own)}." for reason, own in obstacles.items()]
    if len(shared) == len(baseline.records) == len(other.records):  # otherwise a note explains the values already
        pair.notes += _not_as_logged(pair)
    return pair


def _not_as_logged(pair: Pair) -> list[str]:
    """Name the metrics that only some records have in both runs, or that are no plain mean over records."""
    titles = [
        pair.title(own.metric)
        for own in pair.differences
        for run, value in ((pair.baseline, own.baseline), (pair.other, own.value))
        if own.records and value is not None and not math.isclose(value, run.logged[own.metric], abs_tol=_ROUNDING)
    ]
    listed = ", ".join(dict.fromkeys(titles))
    return [f"Taken over the records that have them in both runs, and not as logged: {listed}."] if titles else []


def _keys(pair: Pair, monitor: Monitor | None) -> list[str]:
    """Return the metrics of either run: the monitored one, the tasks' scores, the others, and then each named set's."""
    tasks = task_keys(pair.baseline.config)

    def place(key: str) -> tuple[int, ...]:
        name = name_of(key)
        is_score = name.endswith(("accuracy", MACRO_F1)) or not pair.baseline.is_of_objective(name)
        among_tasks = tasks.index(f"eval_{name}") if f"eval_{name}" in tasks else len(tasks) + (not is_score)
        return monitor is None or key != monitor.key, "/" in key, name in ("token_accuracy", "stop_rate"), among_tasks

    return sorted((key for key in pair.baseline.logged | pair.other.logged if not is_detail(key)), key=place)


def _obstacle(key: str, pair: Pair) -> str | None:
    baseline, other = pair.baseline, pair.other
    for run in (baseline, other):
        if not math.isfinite(run.logged[key]):
            return f"{run.name} has no finite value"
    if reason := obstacle(name_of(key), baseline, other, pair.shared):
        return reason
    has_same_records = len(pair.shared) == len(baseline.records) == len(other.records)
    if baseline.records and other.records and not has_same_records and not _places(key, pair.shared):
        return "no shared record has a value in both runs"
    return None


def _places(key: str, shared: Shared) -> list[int]:
    """Return the places of the shared records that count for a metric.

    A record that both runs answered counts even if only one has the score, as with a right tool's arguments.
    """
    name, only_set = name_of(key), key.partition("/")[2]

    def counts(one: Record, two: Record) -> bool:
        agree = any if "generated" in one and "generated" in two else all
        return only_set in ("", one.get("set")) and agree((has(name, one), has(name, two)))

    return [place for place, records in enumerate(shared) if counts(*records)]


def _paired(key: str, pair: Pair, monitor: Monitor | None) -> Difference | None:
    """Measure a metric on the shared records, and add its changes to the pair. Return None if the records lack it."""
    name, places = name_of(key), _places(key, pair.shared)
    sides = [[pair.shared[place][side] for place in places] for side in (0, 1)]
    if not all(any(has(name, record) for record in side) for side in sides):
        return None
    first, second = (statistic(name, side, pair.baseline.is_of_objective(name)) for side in sides)
    maximized = _is_maximized(key, pair, monitor)
    groups = _grouped(places, first.by_record, second.by_record, maximized)
    if any(groups) and name != MACRO_F1:  # a record has no F1 of its own
        titles = _group_titles(name, [*sides[0], *sides[1]], maximized)
        pair.changes.append(Changes(key, maximized is not None, dict(zip(titles, groups, strict=True))))
    values = whole(first), whole(second)
    changed = int((~np.isclose(first.by_record, second.by_record, rtol=0, atol=_ROUNDING, equal_nan=True)).sum())
    if not changed and abs(values[1] - values[0]) <= _ROUNDING:
        return Difference(pair.other.name, key, *values, Verdict.same, None, len(places))
    interval = paired_interval(first, second) if places[1:] else None
    return Difference(pair.other.name, key, *values, _verdict(interval, changed, maximized), interval, len(places))


def _verdict(interval: tuple[float, float] | None, changed: int, maximized: bool | None) -> Verdict:
    if interval is not None and interval[0] <= 0 <= interval[1]:
        return Verdict.noise
    if interval is None or changed < _LEAST_CHANGES:
        return Verdict.few
    rose = interval[0] > 0
    if maximized is None:
        return Verdict.rose if rose else Verdict.fell
    return Verdict.better if rose == maximized else Verdict.worse


def _grouped(places: Sequence[int], before: Floats, after: Floats, maximized: bool | None) -> list[Scores]:
    """Return the records that gained, those that lost, and the unchanged ones, each in the order to read them in."""
    sign = -1 if maximized is False else 1
    gains = sign * (after - before)

    def listed(chosen: NDArray[np.bool_], order: Floats) -> Scores:
        ordered = [at for at in np.argsort(order, kind="stable").tolist() if chosen[at]]
        return [(places[at], float(before[at]), float(after[at])) for at in ordered]

    unchanged = listed(abs(gains) <= _ROUNDING, sign * after)  # those that both runs get wrong lead
    return [listed(gains > _ROUNDING, -gains), listed(gains < -_ROUNDING, gains), unchanged]


def _group_titles(name: str, records: Sequence[Record], maximized: bool | None) -> list[str]:
    if maximized is None:
        return ["Rose", "Fell", "Unchanged"]
    is_right_or_wrong = all(score in (0, 1) for record in records for score in scores_of(name, record))
    return ["Fixed", "Broke", "Unchanged"] if is_right_or_wrong else ["Improved", "Worsened", "Unchanged"]


def _is_maximized(key: str, pair: Pair, monitor: Monitor | None) -> bool | None:
    """Tell whether more is better. Return None if nothing says so, as for a reward's size."""
    name, runs = name_of(key), (pair.baseline, pair.other)
    own_monitors = [Monitor.of(run.config.evaluation) for run in runs if run.trained or run.config.evaluation.mode]
    for known in filter(None, [monitor, *own_monitors]):
        if name_of(known.key) == name:
            return known.maximized
    if name.endswith("loss") or any(name in run.findings.lower_is_better for run in runs):
        return False
    return True if name.endswith(("accuracy", "agreement", MACRO_F1)) or not runs[0].is_of_objective(name) else None
