"""metrics.jsonl and the progress bar."""

import json
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import Self

import torch
from tqdm import tqdm

from app.data.corpus import Corpus
from app.messages import printable

_BAR = "step {n}/{total} |{bar}| {remaining} left{postfix}"


class Metrics:
    """Does nothing on a rank that is not `active`."""

    def __init__(self, path: Path, done: int, steps: int, active: bool) -> None:
        self._path, self._active = path, active
        # In a log file every update stays, so there they are rarer.
        interval = 0.1 if sys.stderr.isatty() else 10
        self._bar = tqdm(
            initial=done, total=steps, disable=not active, bar_format=_BAR, mininterval=interval, miniters=1
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def step(self, **line: float) -> None:
        if torch.cuda.is_available():
            line["peak_gpu_bytes"] = torch.cuda.max_memory_allocated()
        self._write(line)
        rate = line["tokens"] / line["seconds"]
        self._bar.set_postfix_str(f"loss {line['loss']:.4f}, {rate:,.0f} tokens/s", refresh=False)
        self._bar.update()

    def evaluation(self, step: int, losses: dict[str, float]) -> None:
        if losses and self._active:
            self._write({"step": step, **losses})
            values = ", ".join(f"{name} {loss:.4f}" for name, loss in losses.items())
            self._bar.write(f"Held-out loss at step {step}: {values}")

    def left_out(self, buffer: Corpus) -> None:
        for line in (line for part in buffer.parts for line in part.store.issue_counts.lines()):
            self._bar.write(f"Warning: in the stream's next {len(buffer):,} records, {printable(line)}", sys.stderr)

    def stopped(self, step: int) -> None:
        if self._active:
            then = f"To resume, run the same command with output_dir={shlex.quote(str(self._path.parent))}"
            self._bar.write(printable(f"Saved after step {step}. {then}" if step else "Stopped before step 1."))

    def _write(self, line: dict[str, float]) -> None:
        if self._active:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(line) + "\n")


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
