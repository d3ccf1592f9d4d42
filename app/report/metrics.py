"""This module reads and writes metrics.jsonl, which may still be growing or have a line that a crash has torn."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from app.config.scores import is_detail
from app.files import published_file
from app.messages import warn

Line = dict[str, float]

_POLL_SECONDS = 1.0


def read_metrics(path: Path, offset: int = 0) -> tuple[list[Line], int]:
    """Return the whole lines from a byte offset on, and the offset after them. A torn line is left out."""
    with path.open("rb") as file:
        file.seek(offset)
        whole, newline, _ = file.read().rpartition(b"\n")
    return list(filter(None, map(_parsed, whole.splitlines()))), offset + len(whole + newline)


def append_metrics(path: Path, line: Line) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(line) + "\n")


@contextmanager
def following(path: Path, receive: Callable[[list[Line], bool], None]) -> Iterator[None]:
    """Call `receive` on a thread with the lines that are added from now on, and whether this call is the last."""
    done, offset = threading.Event(), path.stat().st_size

    def follow(offset: int) -> None:
        last = False
        while not last:
            last = done.wait(_POLL_SECONDS)
            lines, offset = read_metrics(path, offset)
            receive(lines, last)

    follower = threading.Thread(target=follow, args=[offset], daemon=True)
    follower.start()
    try:
        yield
    finally:
        done.set()
        follower.join()


def listed(line: Line) -> str:
    """Return the metrics as one line of text, without those of single classes and fields, which may be hundreds."""
    return ", ".join(f"{name} {value:.4f}" for name, value in line.items() if name != "step" and not is_detail(name))


def series(lines: list[Line], key: str) -> tuple[list[float], list[float]]:
    """Return the steps that have a metric, and its values at those steps."""
    chosen = [line for line in lines if key in line]
    return [line["step"] for line in chosen], [line[key] for line in chosen]


def cut_metrics(path: Path, step: int) -> None:
    """Drop the lines after `step`, which a resumed run writes again, and any that a crash has torn."""
    lines = path.read_bytes().splitlines()
    parsed = [(text, _parsed(text)) for text in lines if text.strip()]
    if torn := sum(line is None for _, line in parsed):
        warn(f"{path} has {torn} incomplete line(s), as a crash leaves them. They are removed.")
    with published_file(path) as partial:
        partial.write_bytes(b"".join(text + b"\n" for text, line in parsed if line and line["step"] <= step))


def _parsed(text: bytes) -> Line | None:
    try:
        line = json.loads(text)
    except ValueError:
        return None
    return line if isinstance(line, dict) and isinstance(line.get("step"), int) else None
