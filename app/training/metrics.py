"""This module writes metrics.jsonl and shows the progress bar."""

import shlex
import sys
from pathlib import Path
from typing import Self

import torch

from app.data.corpus import Corpus
from app.data.issues import IssueCounts
from app.progress import ProgressBar
from app.report.metrics import append_metrics, listed, read_metrics, series
from app.training.engine import RankStep


class Metrics:
    """A rank that is not `active` writes and shows nothing."""

    def __init__(self, path: Path, done: int, steps: int, active: bool) -> None:
        self._path, self._active = path, active
        self._bar = ProgressBar("step", steps, done, shown=active)
        self._reported: set[str] = set()
        self.streamed = IssueCounts()
        """These counts cover the buffers that a stream has read since the run was last started or resumed."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.__exit__()

    def step(self, number: int, rank_step: RankStep, results: dict[str, float], lr: float, seconds: float) -> None:
        step, tokens = rank_step.step, rank_step.tokens
        line = {"step": number, "epoch": step.after.epoch, **results, "lr": lr, "records": len(step.records)}
        line |= {"tokens": tokens, "supervised_tokens": rank_step.supervised, "seconds": seconds}
        if torch.cuda.is_available():
            line["peak_gpu_bytes"] = torch.cuda.max_memory_allocated()
        self._write(line)
        self._bar.advance(f"loss {results['loss']:.4f}, {tokens / seconds:,.0f} tokens/s")

    def evaluation(self, step: int, results: dict[str, float], reason_to_stop: str | None = None) -> None:
        if self._active:
            self._write({"step": step, **results, **({"stopped_early": 1} if reason_to_stop else {})})
            self._bar.write(f"Held out, at step {step}: {listed(results)}")
            if reason_to_stop:
                self._bar.write(f"Stopping early: {reason_to_stop}")
            if step == 0:
                self._bar.restart_clock()

    def has_evaluation(self, step: int) -> bool:
        return self._active and step in series(read_metrics(self._path)[0], "eval_loss")[0]

    def new_buffer(self, buffer: Corpus) -> None:
        """Report the records that a stream dropped or changed in a new buffer. An unread field is named only once."""
        for issues in (part.store.issue_counts for part in buffer.parts if self._active):
            for line in issues.lines(leaving_out=self._reported):
                self._bar.write(f"Warning: in the stream's next {len(buffer):,} records, {line}", sys.stderr)
            if quiet := issues.bookkeeping(leaving_out=self._reported):
                self._bar.write(quiet)
            self.streamed.merge(issues)
            self._reported |= issues.unread_names()

    def stopped(self, step: int) -> None:
        if self._active:
            then = f"To resume, run the same command with output_dir={shlex.quote(str(self._path.parent))}"
            self._bar.write(f"Saved after step {step}. {then}" if step else "Stopped before step 1.")

    def _write(self, line: dict[str, float]) -> None:
        if self._active:
            append_metrics(self._path, line)
