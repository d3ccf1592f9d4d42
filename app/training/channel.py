"""The files of the temporary folder through which a launcher and its ranks talk."""

import signal
from contextlib import suppress
from pathlib import Path

from app.atomic import published_file

JOB_FILE, FAILURE_FILE, STOP_FILE = "job.pickle", "failure.txt", "stop.txt"
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def post(path: Path, text: str) -> None:
    """Unless another process has posted there first."""
    with suppress(OSError), published_file(path, overwrite=False) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
