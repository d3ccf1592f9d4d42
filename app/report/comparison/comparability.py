"""This module says which metrics two runs measure in the same way, and what a reader should know about the two."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from app import migrations
from app.config.monitor import Monitor
from app.report.comparison.folders import Record, Run

Shared = Sequence[tuple[Record, Record]]


def obstacle(name: str, baseline: Run, other: Run, shared: Shared) -> str | None:
    """Return the reason why a metric does not mean the same in both runs, if there is one."""
    is_term = baseline.is_of_objective(name) and other.is_of_objective(name)
    first, second = _objective(baseline), _objective(other)
    if is_term and first != second:
        return f"the objectives differ ({first} and {second})"
    # The share that an objective gets right does not depend on its scale, or on how the text is split.
    if name != "token_accuracy" and (not is_term or name.endswith(("accuracy", "macro_f1"))):
        return None
    if is_term and _options(baseline) != _options(other):
        return f"the settings of the objective, {first}, differ"
    if is_term and first in ("dpo", "ipo", "kto") and _base(baseline) != _base(other):
        return "each run is measured against its own base model"
    if first in ("reward", "classify"):  # their loss is for a record, not for a token
        return None
    if None not in (baseline.vocabulary, other.vocabulary) and baseline.vocabulary != other.vocabulary:
        return "the tokenizers differ"
    if differing := sum(one.get("supervised_tokens") != two.get("supervised_tokens") for one, two in shared):
        return f"the supervised tokens of {differing:,} record(s) differ, by tokenizer, template or dataset settings"
    if is_term and any(one.get("loss_weight") != two.get("loss_weight") for one, two in shared):
        return "the records have other weights"
    return None


def notes_on_pair(baseline: Run, other: Run, shared: Shared) -> list[str]:
    notes = []
    if baseline.records and other.records and not shared:
        notes.append("The two share no held-out record. Score both on the same data with app.evaluate.")
    elif shared and not len(shared) == len(baseline.records) == len(other.records):
        notes.append(
            f"The held-out data differ: {baseline.name} has {len(baseline.records):,} records and {other.name} has "
            f"{len(other.records):,}. The values are over the {len(shared):,} that they share."
        )
    if not shared and None in (baseline.vocabulary, other.vocabulary) and _base(baseline) != _base(other):
        notes.append("It is not known whether the tokenizers are the same. If not, the losses are not comparable.")
    for key in ("pattern", "max_new_tokens"):
        one, two = (run.config.evaluation for run in (baseline, other))
        if one.metrics and two.metrics and getattr(one, key) != getattr(two, key):
            notes.append(f"evaluation.{key} differs, so the generated answers were not scored alike.")
    return notes


def notes_on_run(run: Run) -> list[str]:
    model = shlex.quote(f"export.run={run.folder}")
    how = f"python -m app.evaluate {model}" if run.trained else "app.evaluate"
    if not run.logged:
        return [f"{run.name} has no held-out evaluation. To score it: {how} dataset.eval_path=FILE"]
    notes = []
    if not run.records:
        notes.append(
            f"{run.name} has no records to match by content, as in a folder of an earlier release. Its values are as "
            f"logged, on its own held-out data, with no interval and no list of records. Score it again with {how}"
        )
    if run.trained and not (run.folder / "model").exists():
        notes.append(f"{run.name} has not finished. Its latest evaluation, at step {run.step:,}, is compared.")
    best = Monitor.of(run.config.evaluation).best(run.lines)
    if run.trained and run.config.checkpoint.keep_best and best is not None and best["step"] != run.step:
        notes.append(
            f"{run.name} is compared at its last step, {run.step:,}, and was best at step {best['step']:,}. To score "
            f"that one: {how} export.step=best"
        )
    return notes


def _objective(run: Run) -> str:
    objective = run.config.objective
    return objective.name if objective._target_ is None else Path(objective._target_).name


def _options(run: Run) -> dict[str, object]:
    return migrations.objective_options(run.config.objective.options, ())


def _base(run: Run) -> tuple[str | None, ...]:
    return run.config.model.name_or_path, run.config.lora.start_from
