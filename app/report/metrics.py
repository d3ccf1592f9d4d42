"""Reading metrics.jsonl, which may be growing or torn."""

import json
from pathlib import Path

Line = dict[str, float]


def read_metrics(path: Path, offset: int = 0) -> tuple[list[Line], int]:
    """The whole lines from a byte offset on, and the offset after them."""
    with path.open("rb") as file:
        file.seek(offset)
        whole, newline, _ = file.read().rpartition(b"\n")
    return [json.loads(line) for line in whole.splitlines()], offset + len(whole + newline)


def series(lines: list[Line], key: str) -> tuple[list[float], list[float]]:
    """The steps that have a figure, and its values."""
    chosen = [line for line in lines if key in line]
    return [line["step"] for line in chosen], [line[key] for line in chosen]
