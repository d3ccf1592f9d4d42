"""When a sweep ends, this module ranks its jobs by the monitored metric, draws their curves, and compares them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from app.config.monitor import Evaluation, Monitor
from app.messages import UserError, public_override, say, warn
from app.report.charts import line_charts
from app.report.metrics import Line, series
from app.report.page import aligned, write_page
from app.report.results import main_keys, title_of


@dataclass(frozen=True)
class JobResult:
    monitor: Monitor
    lines: list[Line] = field(default_factory=list)
    """The metrics are empty unless the job has finished."""
    best_step: int | None = None
    """The weights of this step are in best_model/."""

    def score(self, monitor: Monitor) -> Evaluation | None:
        """Return the evaluation of the best model if the job kept one, and otherwise the last."""
        found = [each for each in monitor.evaluations(self.lines) if self.best_step in (None, each.step)]
        return found[-1] if found else None

    def rank(self, monitor: Monitor) -> tuple[float, ...]:
        """Return a key that sorts jobs from the best."""
        score = self.score(monitor)
        order = (math.inf, math.inf) if score is None else monitor.order(score)
        return *order, *(Monitor().cost(self.last(key)) for key in ("eval_loss", "loss"))

    def last(self, key: str) -> float | None:
        return next(reversed(series(self.lines, key)[1]), None)


@dataclass
class Entry:
    """A job enters the table when it starts, and gets its folder and its result later."""

    number: int
    overrides: Sequence[str]
    folder: Path
    result: JobResult


class Sweep:
    """This context manager collects a sweep's jobs, and reports on exit, however the sweep ended."""

    def __init__(self) -> None:
        self._jobs: list[Entry] = []
        self._folder = Path()

    def __enter__(self) -> Self:
        return self

    def add(self, sweep_folder: Path, job: Entry) -> None:
        self._folder = sweep_folder
        self._jobs.append(job)

    def __exit__(self, *_: object) -> None:
        if not self._jobs:
            return
        common = set.intersection(*(set(job.overrides) for job in self._jobs))
        # Only a job that has run knows the direction of a user's own metric.
        monitor = next((job for job in self._jobs if job.result.lines), self._jobs[0]).result.monitor
        measured = [key for job in self._jobs for key in main_keys(job.result.lines)]
        keys = (monitor.key, *(job.result.monitor.key for job in self._jobs), "eval_loss", *measured)
        columns = {key: title_of(key) for key in keys}
        ranked = sorted(self._jobs, key=lambda job: job.result.rank(monitor))
        table = _table(ranked, monitor, columns, common)
        say(f"\n{aligned(table)}")

        page = self._folder / "sweep.html"
        charts = {
            title: {f"job {job.number}": series(job.result.lines, key) for job in self._jobs}
            for key, title in (columns | {"loss": "Loss"}).items()
        }
        shared = "\n".join(public_override(override) for override in self._jobs[0].overrides if override in common)
        link = self._compare([job.folder for job in ranked if job.result.last("eval_loss") is not None])
        images = line_charts(charts)
        write_page(page, "sweep.html", title="Spanloom sweep", images=images, table=table, config=shared, link=link)
        say(
            f"Their curves are in {page}"
            + (f", and their differences from the best in {link} beside it." if link else "")
        )

    def _compare(self, folders: Sequence[Path]) -> str | None:
        """Compare the jobs with the first, and return the page's name. A page is not worth failing a sweep for."""
        from app.report.comparison.differences import compare_pair  # imports numpy, which a mistake need not wait for
        from app.report.comparison.folders import read_runs
        from app.report.comparison.page import write_comparison

        if len(folders) < 2:
            return None
        try:
            best, *others = read_runs(folders)
            return write_comparison(self._folder, [compare_pair(best, other) for other in others]).name
        except UserError as error:
            warn(f"The jobs are not compared: {error}")
            return None


def _table(ranked: Sequence[Entry], monitor: Monitor, columns: dict[str, str], common: set[str]) -> list[list[str]]:
    has_best = any(job.result.best_step is not None for job in ranked)
    titles = list(columns.values())
    if has_best:
        titles = [f"{titles[0]} (best)", "At step", *(f"{title} (last)" for title in titles)]
    table = [["Job", *titles, "Last loss", "Overrides", "Folder"]]
    for job in ranked:
        values = ["-" if value is None else f"{value:.4f}" for value in map(job.result.last, [*columns, "loss"])]
        if has_best:
            best = None if job.result.best_step is None else job.result.score(monitor)
            values = (["-", "-"] if best is None else [f"{best.value:.4f}", str(best.step)]) + values
        if not job.result.lines:
            values[0] = "not finished"
        own = " ".join(public_override(override) for override in job.overrides if override not in common)
        table.append([str(job.number), *values, own, str(job.folder)])
    return table
