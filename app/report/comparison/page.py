"""This module shows a comparison, as compare.html and as a table in the terminal."""

import base64
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from markupsafe import Markup

from app.files import published_file
from app.messages import UserError, printable, say, without_secrets
from app.report.charts import Charts, line_charts
from app.report.comparison.comparability import notes_on_run
from app.report.comparison.differences import Changes, Difference, Pair, Verdict
from app.report.comparison.folders import Record, Run, name_of
from app.report.comparison.settings import differing_settings
from app.report.metrics import series
from app.report.page import PAGES, aligned, render
from app.report.results import data_names, is_share, short_name
from app.report.spending import spent

PAGE = "compare.html"
_MARKER = "Compared by Spanloom."
_READING = (
    "The interval comes from drawing the shared held-out records again, the same ones for both runs. A difference "
    "whose interval holds zero is within noise. The interval does not cover what another training seed would change."
)


@dataclass(frozen=True)
class _Row:
    title: str
    figures: list[str]
    """These are the two values, their difference, its interval, and the number of records."""
    verdict: str
    kind: str
    drawn: list[str]
    """The interval's ends and the difference between them have these places in a drawing whose middle is zero."""


def show_differences(pairs: Sequence[Pair]) -> None:
    for note in _notes(_runs(pairs)):
        say(f"Note: {note}")
    for pair in pairs:
        say(f"\n{pair.other.name} against {pair.baseline.name}")
        heading = ["Metric", pair.baseline.name, pair.other.name, "Difference", "95% interval", "Records", "Verdict"]
        if rows := [[row.title, *row.figures, row.verdict] for row in _rows(pair)]:
            say(aligned([heading, *rows]))
        for changes in pair.changes[:1]:
            listing = ", ".join(f"{len(own):,} {title.lower()}" for title, own in changes.groups.items())
            say(f"Records by {pair.title(changes.metric)}: {listing}")
        for note in pair.notes:
            say(f"Note: {note}")


def write_comparison(folder: Path, pairs: Sequence[Pair]) -> Path:
    """Write the page. It replaces an earlier comparison, and nothing else."""
    path = folder / PAGE
    try:
        if path.exists() and _MARKER.encode() not in path.read_bytes():
            raise UserError(f"{path} is not a page of Spanloom's, and would be overwritten. Set another output_dir.")
        folder.mkdir(parents=True, exist_ok=True)
        with published_file(path) as partial:
            partial.write_text(_rendered(pairs), encoding="utf-8")
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Set another output_dir.") from None
    return path


def _rendered(pairs: Sequence[Pair]) -> str:
    runs = _runs(pairs)
    script = (PAGES / "compare.js").read_text(encoding="utf-8")
    tables = [{"name": pair.other.name, "notes": pair.notes, "rows": _rows(pair)} for pair in pairs]
    losses = (own for pair in pairs for own in pair.differences if own.metric == "eval_loss")
    return render(
        "compare.html",
        title=f"{runs[1].name if len(pairs) == 1 else f'{len(pairs)} runs'} against {runs[0].name}",
        marker=_MARKER,
        reading=_READING,
        runs=[{"name": run.name, "about": _about(run), "folder": run.folder} for run in runs],
        notes=_notes(runs),
        pairs=tables,
        settings=differing_settings([run.config for run in runs]),
        images=line_charts(_charts(runs, pairs)),
        incomparable=any(own.verdict is Verdict.incomparable for own in losses),
        has_records=any(pair.changes for pair in pairs),
        # With no `<` in it, no text can end the element that holds the data.
        data=Markup(json.dumps(_records(pairs), ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")),
        script=Markup(script),
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _runs(pairs: Sequence[Pair]) -> list[Run]:
    return [pairs[0].baseline, *(pair.other for pair in pairs)]


def _notes(runs: Sequence[Run]) -> list[str]:
    return [note for run in runs for note in notes_on_run(run)]


def _about(run: Run) -> str:
    config = run.config
    if run.trained:
        text = f"{short_name(config.model.name_or_path)}, trained on {', '.join(data_names(config))}"
        text += f", at step {run.step:,}."
    else:
        model = without_secrets(config.export.run or config.lora.start_from or config.model.name_or_path)
        text = f"An evaluation of {model}" + (f", at step {run.step:,}." if config.export.run else ".")
    return text + "".join(f" {title}: {value}." for title, value in spent(run.folder).items())


def _rows(pair: Pair) -> list[_Row]:
    return [_row(found, pair) for found in pair.differences]


def _row(found: Difference, pair: Pair) -> _Row:
    key, change, interval = found.metric, found.difference, found.interval
    form = ".1%" if is_share(key, pair.config_of(key)) else ".4f"
    figures = ["" if value is None else f"{value:{form}}" for value in (found.baseline, found.value)]
    figures.append("" if change is None else f"{change:+z{form}}")
    figures.append("" if interval is None else " to ".join(f"{end:+{form}}" for end in interval))
    figures.append("" if found.records is None else f"{found.records:,}")
    drawn = []
    if interval is not None and change is not None:
        reach = max(map(abs, (*interval, change))) or 1
        drawn = [f"{50 + 45 * value / reach:.1f}%" for value in (interval[0], change, interval[1])]
    return _Row(pair.title(key), figures, found.verdict.value, found.verdict.name, drawn)


def _charts(runs: Sequence[Run], pairs: Sequence[Pair]) -> Charts:
    """Chart the held-out metrics over all sets and the training, where any run has more than one point."""
    titles = {own.metric: pair.title(own.metric) for pair in pairs for own in pair.differences if "/" not in own.metric}
    titles |= {"loss": "Training loss", "lr": "Learning rate", "grad_norm": "Gradient norm, before clipping"}
    charts = {title: {run.name: series(run.lines, key) for run in runs} for key, title in titles.items()}
    return {title: curves for title, curves in charts.items() if any(steps[1:] for steps, _ in curves.values())}


def _records(pairs: Sequence[Pair]) -> dict[str, Any]:
    """Return the data for compare.js. Each distinct text is there once, and the records refer to it by its place."""
    places: dict[str, int] = {}

    def place(text: object) -> int | None:
        return None if text is None else places.setdefault(printable(str(text).strip()), len(places))

    def row(one: Record, two: Record) -> list[int | None]:
        origin = without_secrets(one["origin"]) + (f" ({one['set']})" if "set" in one else "")
        expected = _texts(one, "expected", "label" if "predicted" in one else "target_text")
        answers = [_texts(own, "generated", "predicted") for own in (one, two)]
        return list(map(place, [origin, one.get("prompt") or None, expected, one.get("rejected_text"), *answers]))

    listed = [
        {
            "name": printable(pair.other.name),
            "rows": [row(*records) for records in pair.shared],
            "metrics": [_metric(changes, pair) for changes in pair.changes],
        }
        for pair in pairs
        if pair.changes
    ]
    return {"baseline": printable(pairs[0].baseline.name), "pairs": listed, "texts": list(places)}


def _texts(record: Record, field: str, otherwise: str) -> object:
    """Return a record's answer, or all of them in turn, since two runs may each be worst at another one."""
    if answers := record.get("answers"):
        return "\n\n".join(f"[{number}] {own[field].strip()}" for number, own in enumerate(answers, start=1))
    return record.get(field, record.get(otherwise))


def _metric(changes: Changes, pair: Pair) -> dict[str, Any]:
    name = name_of(changes.metric)
    is_of_answers = name == "accuracy" or not (name == "token_accuracy" or pair.baseline.is_of_objective(name))
    return {
        "title": printable(pair.title(changes.metric)),
        "of_answers": is_of_answers and changes.has_direction,
        "groups": [
            {"title": title, "records": [[at, f"{before:.4g}", f"{after:.4g}"] for at, before, after in records]}
            for title, records in changes.groups.items()
        ],
    }
