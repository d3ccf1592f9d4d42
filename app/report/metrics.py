"""metrics.jsonl, which may be growing or torn."""

import json
from contextlib import suppress
from pathlib import Path

Line = dict[str, float]


def read_metrics(path: Path, offset: int = 0) -> tuple[list[Line], int]:
    """The whole lines from a byte offset on, and the offset after them."""
    with path.open("rb") as file:
        file.seek(offset)
        whole, newline, _ = file.read().rpartition(b"\n")
    return [json.loads(line) for line in whole.splitlines()], offset + len(whole + newline)


def series(lines: list[Line], key: str) -> tuple[list[float], list[float]]:
    """The steps that have a metric, and its values."""
    chosen = [line for line in lines if key in line]
    return [line["step"] for line in chosen], [line[key] for line in chosen]


def cut_metrics(path: Path, step: int) -> None:
    """Drop the lines after `step`, which a resumed run writes again, and any that a crash has torn."""
    with path.open("r+b") as file:
        end = 0
        with suppress(ValueError):
            for line in file:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
                end += len(line)
        file.truncate(end)
