"""Run Spanloom from a script or a notebook. Each function takes the overrides of its command, as a list.

    from app import api

    result = api.train(["+recipe=qwen_thd", "dataset=chat", "dataset.path=chats.jsonl"])
    print(result.model_dir, result.eval_loss)

A mistake raises `UserError`, as does a rank's failure. The ranks are processes of their own, so the caller's process
holds no model afterwards, and can call again.
"""

import json
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from app import compare as compare_command
from app import evaluate as evaluate_command
from app import export as export_command
from app import generate as generate_command
from app import prepare as prepare_command
from app import preview as preview_command
from app import train as train_command
from app.checkpoint.ownership import is_own_export
from app.cli.composition import Completion, compose_config, resuming
from app.config import Config
from app.data.corpus import Corpus
from app.data.dataset import Data
from app.messages import UserError
from app.report.comparison.differences import Difference
from app.report.metrics import Line, read_metrics

__all__ = [
    "ComparisonResult",
    "DataResult",
    "Difference",
    "EvaluationResult",
    "ExportResult",
    "GenerationResult",
    "SplitSummary",
    "TrainResult",
    "UserError",
    "compare",
    "evaluate",
    "export",
    "generate",
    "prepare",
    "preview",
    "train",
]


@dataclass(frozen=True)
class TrainResult:
    """A training run returns its folders and metrics. A folder that it did not write is None, as in a dry run."""

    output_dir: Path | None
    model_dir: Path | None
    adapter_dir: Path | None
    best_model_dir: Path | None
    metrics: list[Line]
    """These are the lines of metrics.jsonl: one for each step, and one for each evaluation."""

    @property
    def loss(self) -> float | None:
        """Return the training loss of the last step."""
        return self._last("loss")

    @property
    def eval_loss(self) -> float | None:
        return self._last("eval_loss")

    def _last(self, key: str) -> float | None:
        return next((line[key] for line in reversed(self.metrics) if key in line), None)


@dataclass(frozen=True)
class EvaluationResult:
    output_dir: Path
    metrics: Line
    """An evaluation writes this one line to metrics.jsonl."""
    records: list[dict[str, Any]]
    """Each entry is a line of records.jsonl, with one record's results."""

    @property
    def eval_loss(self) -> float:
        return self.metrics["eval_loss"]


@dataclass(frozen=True)
class ExportResult:
    output_dir: Path
    step: int


@dataclass(frozen=True)
class GenerationResult:
    path: Path
    """This is generations.jsonl, which may be large."""
    summary: dict[str, float]

    @property
    def output_dir(self) -> Path:
        return self.path.parent

    @property
    def generations(self) -> list[dict[str, Any]]:
        """Read the lines of generations.jsonl."""
        return [json.loads(line) for line in self.path.read_bytes().splitlines()]


@dataclass(frozen=True)
class ComparisonResult:
    page: Path
    differences: list[Difference]
    """There is an entry for each metric of each run after the first, which is the baseline."""


@dataclass(frozen=True)
class SplitSummary:
    records: int
    samples: int
    tokens: int
    supervised_tokens: int
    warnings: list[str]
    """The warnings say what was dropped from the data or changed in it."""
    store_dirs: list[Path]
    """These folders of the token store hold the split. A stream has none."""


@dataclass(frozen=True)
class DataResult:
    train: SplitSummary
    """For a stream, the summary covers only the first records."""
    held_out: dict[str, SplitSummary]
    """The keys are the sets' names. The set of `dataset.eval_split` or `dataset.eval_path` has the empty name."""


def train(overrides: Sequence[str] = ()) -> TrainResult:
    """Train a model. Ctrl-C or SIGTERM saves a checkpoint and raises `SystemExit`; the same `output_dir` resumes."""
    outputs = train_command.run(_config(overrides))
    if outputs is None:
        return TrainResult(None, None, None, None, [])
    folders = (folder if is_own_export(folder) else None for folder in (outputs.adapter, outputs.best_model))
    return TrainResult(outputs.folder, outputs.model, next(folders), next(folders), read_metrics(outputs.metrics)[0])


def evaluate(overrides: Sequence[str] = ()) -> EvaluationResult:
    outputs = evaluate_command.run(_config(overrides, evaluate_command.complete))
    records = [json.loads(line) for line in outputs.records.read_bytes().splitlines()]
    return EvaluationResult(outputs.folder, read_metrics(outputs.metrics)[0][0], records)


def export(overrides: Sequence[str] = ()) -> ExportResult:
    return ExportResult(*export_command.run(_config(overrides, export_command.complete)))


def generate(overrides: Sequence[str] = ()) -> GenerationResult:
    """Sample, score and keep answers. After an interruption, the same `output_dir` goes on."""
    return GenerationResult(*generate_command.run(_config(overrides, generate_command.complete)))


def compare(overrides: Sequence[str] = ()) -> ComparisonResult:
    """Compare the folders in `compare.runs` with the first of them, print the differences, and write compare.html."""
    return ComparisonResult(*compare_command.run(_config(overrides, compare_command.complete)))


def preview(overrides: Sequence[str] = ()) -> DataResult:
    """Print the preview, and write any files that `preview.dump` and `preview.html` name."""
    return _data_result(preview_command.run(_config(overrides)))


def prepare(overrides: Sequence[str] = ()) -> DataResult:
    return _data_result(prepare_command.run(_config(overrides)))


def _config(overrides: Sequence[str], complete: Completion = resuming) -> Config:
    # The folder is named as Hydra names a job's, with a suffix that tells apart calls within one second.
    return compose_config(overrides, time.strftime("outputs/%Y-%m-%d/%H-%M-%S-") + secrets.token_hex(2), complete)


def _data_result(data: Data) -> DataResult:
    return DataResult(_summary(data.inspected), {name: _summary(held) for name, held in data.held_out.items()})


def _summary(corpus: Corpus) -> SplitSummary:
    stores = [part.store for part in corpus.parts]
    return SplitSummary(
        records=len(corpus),
        samples=len(corpus.lengths),
        tokens=int(corpus.lengths.sum()),
        supervised_tokens=int(corpus.supervised.sum()),
        warnings=[line for store in stores for line in store.issue_counts.lines()],
        store_dirs=[store.folder for store in stores if store.folder is not None],
    )
