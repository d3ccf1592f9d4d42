"""The end of a sweep: its jobs by evaluation loss, and their curves on one page."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from app.messages import say
from app.report.metrics import Line, read_metrics, series
from app.report.page import write_page


@dataclass
class _Job:
    number: int
    overrides: Sequence[str]
    folder: Path
    lines: list[Line] = field(default_factory=list)
    """Empty unless it finished."""

    def last(self, key: str) -> float:
        values = series(self.lines, key)[1]
        return values[-1] if values and math.isfinite(values[-1]) else math.inf


class Sweep:
    """Reports on leaving, however the sweep ended."""

    def __init__(self) -> None:
        self._jobs: list[_Job] = []
        self._folder = Path()

    def __enter__(self) -> Self:
        return self

    @contextmanager
    def job(self, sweep_folder: Path, number: int, overrides: Sequence[str], folder: Path) -> Iterator[None]:
        self._folder = sweep_folder
        self._jobs.append(job := _Job(number, list(overrides), folder))
        yield
        job.lines = read_metrics(folder / "metrics.jsonl")[0]

    def __exit__(self, *_: object) -> None:
        if not self._jobs:
            return
        common = set.intersection(*(set(job.overrides) for job in self._jobs))
        table = [["Job", "Evaluation loss", "Last loss", "Overrides", "Folder"]]
        for job in sorted(self._jobs, key=lambda job: (job.last("eval_loss"), job.last("loss"))):
            losses = [f"{value:.4f}" if value < math.inf else "-" for value in map(job.last, ("eval_loss", "loss"))]
            own = " ".join(override for override in job.overrides if override not in common)
            table.append([str(job.number), *(losses if job.lines else ["not finished", "-"]), own, str(job.folder)])
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        say("\n" + "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table))

        page = self._folder / "sweep.html"
        charts = {
            title: {f"job {job.number}": series(job.lines, key) for job in self._jobs}
            for title, key in (("Loss", "loss"), ("Evaluation loss", "eval_loss"))
        }
        shared = "\n".join(override for override in self._jobs[0].overrides if override in common)
        write_page(page, "Spanloom sweep", charts, table=table, config=shared)
        say(f"Their curves are in {page}")
