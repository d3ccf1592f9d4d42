"""The end of a sweep: its jobs by the monitored metric, the best first, and their curves on one page."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from app.config.monitor import Monitor
from app.messages import say
from app.report.charts import line_charts
from app.report.metrics import Line, read_metrics, series
from app.report.page import write_page
from app.report.results import title_of


@dataclass
class _Job:
    number: int
    overrides: Sequence[str]
    folder: Path
    monitor: Monitor
    lines: list[Line] = field(default_factory=list)
    """Empty unless it finished."""

    def last(self, key: str) -> float | None:
        return next(reversed(series(self.lines, key)[1]), None)


class Sweep:
    """Reports on leaving, however the sweep ended."""

    def __init__(self) -> None:
        self._jobs: list[_Job] = []
        self._folder = Path()

    def __enter__(self) -> Self:
        return self

    @contextmanager
    def job(
        self, sweep_folder: Path, number: int, overrides: Sequence[str], folder: Path, monitor: Monitor
    ) -> Iterator[None]:
        self._folder = sweep_folder
        self._jobs.append(job := _Job(number, list(overrides), folder, monitor))
        yield
        job.lines = read_metrics(folder / "metrics.jsonl")[0]

    def __exit__(self, *_: object) -> None:
        if not self._jobs:
            return
        common = set.intersection(*(set(job.overrides) for job in self._jobs))
        monitor = self._jobs[0].monitor
        columns = {key: title_of(key) for key in (*(job.monitor.key for job in self._jobs), "eval_loss")}
        columns["loss"] = "Last loss"
        table = [["Job", *columns.values(), "Overrides", "Folder"]]

        def rank(job: _Job) -> list[float]:
            return [
                monitor.cost(job.last(monitor.key)),
                *(Monitor().cost(job.last(key)) for key in ("eval_loss", "loss")),
            ]

        for job in sorted(self._jobs, key=rank):
            values = ["-" if value is None else f"{value:.4f}" for value in map(job.last, columns)]
            own = " ".join(override for override in job.overrides if override not in common)
            table.append(
                [str(job.number), values[0] if job.lines else "not finished", *values[1:], own, str(job.folder)]
            )
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        say("\n" + "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table))

        page = self._folder / "sweep.html"
        charts = {
            title: {f"job {job.number}": series(job.lines, key) for job in self._jobs}
            for key, title in (columns | {"loss": "Loss"}).items()
        }
        shared = "\n".join(override for override in self._jobs[0].overrides if override in common)
        write_page(page, "sweep.html", title="Spanloom sweep", images=line_charts(charts), table=table, config=shared)
        say(f"Their curves are in {page}")
