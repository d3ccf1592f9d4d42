"""Runs each case in a process of its own, so that a crash, a hang or leaked GPU memory ends with that case.

The cases start side by side. One that needs the card alone prepares what it can and then waits. Once no other is at
work, those that wait take the card in turn.
"""

import json
import multiprocessing
import os
import tempfile
import textwrap
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.gpu.bench import Bench, Report, Skipped

Case = Callable[[Bench], str | Report]
"""Returns what it found, or raises."""

FAILED, CUT_SHORT = "FAILED", "CUT SHORT"
_LOG_CHARACTERS = 4000


@dataclass(frozen=True)
class Limits:
    jobs: int
    """The most cases at work side by side."""
    case_seconds: float
    """For a case's preparation, and again for its turn on the card."""
    total_seconds: float


class _Running:
    def __init__(self, name: str, case: Case, bench: Bench) -> None:
        self.name = name
        self.bench = bench.inside(Path(tempfile.mkdtemp(dir=bench.folder)))
        (self.bench.folder / "log").touch()
        self.process = multiprocessing.get_context("spawn").Process(target=_run, args=(case, self.bench))
        self.process.start()
        self.started = time.monotonic()

    def give_card(self) -> None:
        self.started = time.monotonic()
        self.bench.waiting_file.unlink()

    @property
    def waits(self) -> bool:
        return self.bench.waiting_file.exists() and self.process.is_alive()

    def end(self, outcome: str, why: str) -> dict[str, Any]:
        """Return the case's own result. If it left none, return the `outcome`, with the end of its newest log."""
        if self.process.is_alive():
            _kill_tree(psutil.Process(self.process.pid))
        self.process.join()
        folder, seconds = self.bench.folder, round(time.monotonic() - self.started)
        if (folder / "result").exists():
            return {"case": self.name, "seconds": seconds} | json.loads((folder / "result").read_text())
        newest = max(folder.rglob("log"), key=lambda log: log.stat().st_mtime)
        text = f"{newest.read_text(errors='replace')[-_LOG_CHARACTERS:]}\n{why}".strip()
        return {"case": self.name, "seconds": seconds, "outcome": outcome, "text": text}


def run_cases(cases: dict[str, Case], bench: Bench, limits: Limits) -> dict[str, str]:
    """Print each result as it comes, and append it to the results file. Return each case's outcome."""
    pending, outcomes = list(cases), {}
    running: list[_Running] = []
    deadline = time.monotonic() + limits.total_seconds

    def report(result: dict[str, Any]) -> None:
        outcomes[result["case"]] = result["outcome"]
        with bench.results.open("a", encoding="utf-8") as file:
            file.write(json.dumps(result) + "\n")
        heading = f"{result['case']}: {result['outcome']} after {result['seconds']} s"
        print(f"{heading}\n{textwrap.indent(result['text'], '    ')}", flush=True)

    try:
        while (pending or running) and time.monotonic() < deadline:
            for own in list(running):
                if not own.process.is_alive():
                    running.remove(own)
                    report(own.end(FAILED, f"It ended with status {own.process.exitcode}."))
                elif not own.waits and time.monotonic() - own.started > limits.case_seconds:
                    running.remove(own)
                    report(own.end(FAILED, f"It was ended after {limits.case_seconds:g} s."))
            at_work = sum(not own.waits for own in running)
            if pending and at_work < limits.jobs:
                name = pending.pop(0)
                running.append(_Running(name, cases[name], bench))
            elif running and not at_work:
                running[0].give_card()
            else:
                time.sleep(0.1)
    finally:  # also after Ctrl-C
        for own in running:
            report(own.end(CUT_SHORT, "The check ended before this case did."))
        for name in pending:
            report(
                {"case": name, "seconds": 0, "outcome": CUT_SHORT, "text": "The check ended before this case began."}
            )
    return outcomes


def _run(case: Case, bench: Bench) -> None:
    with (bench.folder / "log").open("w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    try:
        found = case(bench)
        result = {"outcome": "passed"} | (found._asdict() if isinstance(found, Report) else {"text": found})
    except Skipped as reason:
        result = {"outcome": "skipped", "text": str(reason)}
    except (Exception, SystemExit):
        result = {"outcome": FAILED, "text": traceback.format_exc()[-_LOG_CHARACTERS:].strip()}
    (bench.folder / "result").write_text(json.dumps(result))


def _kill_tree(root: psutil.Process) -> None:
    processes = [root, *root.children(recursive=True)]
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes[1:], timeout=10)
