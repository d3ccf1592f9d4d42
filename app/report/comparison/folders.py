"""This module reads what a comparison needs from the folder of a run or an evaluation."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from app.config import Config
from app.config.conversion import read_config
from app.config.scores import built_in_scores, metric_name
from app.messages import UserError, first_line
from app.report.findings import Findings
from app.report.metrics import Line, read_metrics

Record = dict[str, Any]
"""A record is a line of records.jsonl."""


def name_of(key: str) -> str:
    """Return a metric's name in records.jsonl, given its key in metrics.jsonl."""
    return key.removeprefix("eval_").partition("/")[0]


@dataclass(frozen=True)
class Run:
    name: str
    folder: Path
    config: Config
    lines: list[Line]
    step: int
    """The evaluation at this step is compared."""
    logged: Line
    """These are that evaluation's metrics, as metrics.jsonl has them. They are empty if nothing was held out."""
    records: dict[tuple[str, int], Record]
    """A key is the digest of a record's content, and the number of equal records before it."""
    vocabulary: str | None
    """This is a digest of the tokenizer's vocabulary, if the folder has one."""
    findings: Findings

    @property
    def trained(self) -> bool:
        return any("loss" in line for line in self.lines)

    def is_of_objective(self, name: str) -> bool:
        """Tell whether a metric is the loss or another of the objective's own, and not a score of generated answers."""
        specs = self.config.evaluation.metrics
        generated = (*self.findings.generated_scores, *built_in_scores(specs), *map(metric_name, specs))
        return name not in (*generated, "token_accuracy", "stop_rate")


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """Read the folders, and name each by the part of its path that tells it from the others."""
    paths = [Path(os.path.abspath(folder)) for folder in folders]
    [(repeated, times)] = Counter(path.resolve() for path in paths).most_common(1)
    if times > 1:
        raise UserError(f"compare.runs names {repeated} {times} times. Name each folder once.")
    names = [str(path.relative_to(os.path.commonpath([path.parent for path in paths]))) for path in paths]
    return [read_run(f"job {name}" if name.isdigit() else name, path) for name, path in zip(names, paths, strict=True)]


def read_run(name: str, folder: Path) -> Run:
    _require_results(folder)
    config = read_config(folder / "config.yaml")
    try:
        lines, findings = read_metrics(folder / "metrics.jsonl")[0], Findings.read(folder)
        records, vocabulary = _read_records(folder / "records.jsonl"), _vocabulary(folder, findings)
    except (OSError, ValueError, KeyError, TypeError) as error:
        problem = f"{type(error).__name__}: {first_line(error)}"
        raise UserError(f"A file in {folder} cannot be read ({problem}). Leave it out of compare.runs.") from None
    if not lines:
        raise UserError(f"{folder} has no metrics yet. Wait for its first step, or leave it out of compare.runs.")
    evaluations = {int(line["step"]): line for line in lines if "eval_loss" in line}
    step = max(evaluations, default=int(lines[-1]["step"]))
    if findings.step != step:  # a run that is evaluating now, or was resumed from an earlier step, has other records
        records = {}
    logged = {key: value for key, value in evaluations.get(step, {}).items() if key.startswith("eval_")}
    return Run(name, folder, config, lines, step, logged, records, vocabulary, findings)


def _require_results(folder: Path) -> None:
    def has_results(path: Path) -> bool:
        return (path / "config.yaml").is_file() and (path / "metrics.jsonl").is_file()

    if has_results(folder):
        return
    advice = "Name the output_dir of app.train or app.evaluate."
    if not folder.is_dir():
        raise UserError(f"compare.runs names {folder}, and there is no such folder. {advice}")
    if inside := sorted(filter(has_results, folder.iterdir())):
        advice = f"Name the folders inside it, such as {inside[0]}."
    elif has_results(folder.parent):
        advice = f"Name the run's own folder, {folder.parent}, or score this one with app.evaluate first."
    raise UserError(f"{folder} has no config.yaml and metrics.jsonl, so there is nothing to compare. {advice}")


def _read_records(path: Path) -> dict[tuple[str, int], Record]:
    """Return no records if there is no file, or if its lines have no digest to match them by."""
    records = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()] if path.exists() else []
    if not all("content_digest" in record for record in records):
        return {}
    seen: Counter[str] = Counter()
    keyed = {}
    for record in records:
        keyed[record["content_digest"], seen[record["content_digest"]]] = record
        seen[record["content_digest"]] += 1
    return keyed


def _vocabulary(folder: Path, findings: Findings) -> str | None:
    if findings.vocabulary is not None:
        return findings.vocabulary
    for path in [*folder.glob("run_manifest.json"), *folder.glob("checkpoints/step-*/checkpoint.json")]:
        return json.loads(path.read_bytes())["run"]["identity"]["model"]["the tokenizer's vocabulary"]
    return None
