"""metrics.jsonl and the progress bar."""

import json
import shlex
import sys
from pathlib import Path
from typing import Self

import torch
from tqdm import tqdm

from app.data.corpus import Corpus
from app.messages import printable
from app.training.engine import RankStep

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

    def step(self, number: int, rank_step: RankStep, results: dict[str, float], lr: float, seconds: float) -> None:
        step, tokens = rank_step.step, rank_step.tokens
        line = {"step": number, "epoch": step.after.epoch, **results, "lr": lr, "records": len(step.records)}
        line |= {"tokens": tokens, "supervised_tokens": rank_step.supervised, "seconds": seconds}
        if torch.cuda.is_available():
            line["peak_gpu_bytes"] = torch.cuda.max_memory_allocated()
        self._write(line)
        self._bar.set_postfix_str(f"loss {results['loss']:.4f}, {tokens / seconds:,.0f} tokens/s", refresh=False)
        self._bar.update()

    def evaluation(self, step: int, results: dict[str, float]) -> None:
        if results and self._active:
            self._write({"step": step, **results})
            listed = ", ".join(f"{name} {value:.4f}" for name, value in results.items())
            self._bar.write(f"Held-out loss at step {step}: {listed}")

    def new_buffer(self, buffer: Corpus) -> None:
        """Say what a stream left out or changed in it."""
        lines = [line for part in buffer.parts for line in part.store.issue_counts.lines()] if self._active else []
        for line in lines:
            self._bar.write(f"Warning: in the stream's next {len(buffer):,} records, {printable(line)}", sys.stderr)

    def stopped(self, step: int) -> None:
        if self._active:
            then = f"To resume, run the same command with output_dir={shlex.quote(str(self._path.parent))}"
            self._bar.write(printable(f"Saved after step {step}. {then}" if step else "Stopped before step 1."))

    def _write(self, line: dict[str, float]) -> None:
        if self._active:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(line) + "\n")
