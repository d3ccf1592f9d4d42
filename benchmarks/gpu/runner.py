"""Runs each case in a process of its own, so that a crash, a hang or leaked GPU memory ends with that case."""

import multiprocessing
import os
import tempfile
import textwrap
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.gpu.bench import Bench, Skipped

Case = Callable[[Bench], str]
"""Returns what it found, or raises."""

_LOG_CHARACTERS = 4000


def run_cases(cases: dict[str, Case], bench: Bench, limit: float) -> list[str]:
    """Prints each outcome as it comes. Returns the names of the cases that failed."""
    failed = []
    for name, case in cases.items():
        started = time.monotonic()
        with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
            outcome, text = _run_apart(case, bench, Path(folder), limit)
        print(
            f"{name}: {outcome} after {time.monotonic() - started:.0f} s\n{textwrap.indent(text, '    ')}", flush=True
        )
        if outcome == "FAILED":
            failed.append(name)
    return failed


def _run_apart(case: Case, bench: Bench, folder: Path, limit: float) -> tuple[str, str]:
    process = multiprocessing.get_context("spawn").Process(target=_run, args=(case, bench, folder))
    (folder / "log").touch()
    process.start()
    try:
        process.join(limit)
    finally:
        if timed_out := process.is_alive():
            _kill_tree(psutil.Process(process.pid))
            process.join()
    if (folder / "outcome").exists():
        outcome, _, text = (folder / "outcome").read_text().partition("\n")
        return outcome, text
    # The newest log is that of the command that was running, if one was.
    newest = max(folder.rglob("log"), key=lambda log: log.stat().st_mtime)
    why = f"It was ended after {limit:g} s." if timed_out else f"It ended with status {process.exitcode}."
    return "FAILED", f"{newest.read_text(errors='replace')[-_LOG_CHARACTERS:]}\n{why}".strip()


def _run(case: Case, bench: Bench, folder: Path) -> None:
    with (folder / "log").open("w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    try:
        outcome = f"passed\n{case(bench.inside(folder))}"
    except Skipped as reason:
        outcome = f"skipped\n{reason}"
    except (Exception, SystemExit):
        outcome = f"FAILED\n{traceback.format_exc()[-_LOG_CHARACTERS:].strip()}"
    (folder / "outcome").write_text(outcome)


def _kill_tree(root: psutil.Process) -> None:
    processes = [root, *root.children(recursive=True)]
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes[1:], timeout=10)
