"""checkpoint.json: what a checkpoint says of itself.

The stored keys are spelt out here, so renaming a field in the code does not change the format. A later release may
add a field that an older reader can do without. Any other change needs a new version, and a reader for this one.
"""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from app.batching.sampler import Position, Step
from app.checkpoint.fingerprint import RunFingerprint
from app.config.batches import BatchSettings
from app.config.monitor import Monitor
from app.messages import UserError, first_line, warn

CHECKPOINT_VERSION = 1
MANIFEST = "checkpoint.json"

Files = dict[str, tuple[int, str]]
"""Each file's size and SHA-256, by name."""


class Damaged(Exception):
    """A checkpoint's files are not as they were written."""


class Plateau(NamedTuple):
    """For early stopping: the monitored metric's best value, and how many evaluations since have not beaten it."""

    best: float
    evaluations: int = 0


@dataclass(frozen=True)
class Progress:
    step: int = 0
    position: Position = field(default_factory=Position)
    best_step: int | None = None
    best_value: float | None = None
    """Of the monitored metric, at `best_step`."""
    stream_stop_ids: tuple[int, ...] = ()
    """The stop tokens that a stream has trained so far, which the export must list."""
    plateau: Plateau | None = None

    def after(self, step: Step, streamed: bool) -> "Progress":
        stop_ids = sorted({*self.stream_stop_ids, *step.corpus.stop_ids}) if streamed else ()
        return replace(self, step=self.step + 1, position=step.after, stream_stop_ids=tuple(stop_ids))

    def with_best(self, value: float, monitor: Monitor) -> "Progress":
        better = monitor.improves(value, self.best_value)
        return replace(self, best_step=self.step, best_value=value) if better else self

    def with_plateau(self, value: float, monitor: Monitor) -> "Progress":
        if self.plateau is None or monitor.improves(value, self.plateau.best):
            return replace(self, plateau=Plateau(value))
        return replace(self, plateau=Plateau(self.plateau.best, self.plateau.evaluations + 1))

    def is_out_of(self, patience: int | None) -> bool:
        return patience is not None and self.plateau is not None and self.plateau.evaluations >= patience


@dataclass(frozen=True)
class Run:
    """What stays with a run from one start to the next."""

    id: str
    """Also its id in W&B."""
    steps: int
    batches: BatchSettings
    fingerprint: RunFingerprint
    stop_ids: tuple[int, ...] | None = None
    """That the data trains. With the next, this lets a checkpoint be exported without the run's data."""
    chat_template: str | None = None
    """The text of `dataset.chat_template`."""


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    run: Run
    progress: Progress
    files: Files


def write_manifest(checkpoint: Checkpoint) -> None:
    (checkpoint.folder / MANIFEST).write_text(json.dumps(_stored(checkpoint), indent=1), encoding="utf-8")


def read_manifest(folder: Path, quiet: bool = False) -> Checkpoint:
    try:
        saved = json.loads((folder / MANIFEST).read_bytes())
        if saved["version"] != CHECKPOINT_VERSION:
            raise UserError(
                f"{folder} has format version {saved['version']}, and this Spanloom reads version "
                f"{CHECKPOINT_VERSION}. Upgrade Spanloom."
            )
        files = {name: (size, digest) for name, (size, digest) in saved["files"].items()}
        checkpoint = Checkpoint(folder, _read_run(saved["run"]), _read_progress(saved["progress"]), files)
    except KeyError as error:
        raise Damaged(f"{MANIFEST} lacks the field {error}") from None
    except (FileNotFoundError, ValueError, TypeError, AttributeError) as error:
        raise Damaged(f"{MANIFEST} cannot be read ({first_line(error)})") from None
    if not quiet and (unknown := _unknown_fields(saved, _stored(checkpoint))):
        warn(
            f"{folder / MANIFEST} has fields that this version of Spanloom does not use, probably from a later one: "
            f"{', '.join(unknown)}. The checkpoint is read without them."
        )
    return checkpoint


def _read_progress(saved: dict[str, Any]) -> Progress:
    position = saved["position"]
    return Progress(
        step=saved["step"],
        position=Position(
            epoch=position["epoch"], window=position["window"], steps=position["steps"], cursors=position["cursors"]
        ),
        best_step=saved["best_step"],
        best_value=saved["best_loss"],
        plateau=Plateau(*saved["plateau"]) if "plateau" in saved else None,
        stream_stop_ids=tuple(saved.get("stream_stop_ids", ())),
    )


def _read_run(saved: dict[str, Any]) -> Run:
    batches, fingerprint = saved["batches"], saved["identity"]
    return Run(
        id=saved["id"],
        steps=saved["steps"],
        stop_ids=tuple(saved["stop_ids"]) if "stop_ids" in saved else None,
        chat_template=saved.get("chat_template"),
        batches=BatchSettings(
            records=batches["records"],
            tokens=batches["tokens"],
            row_tokens=batches["row_tokens"],
            shuffle=batches["shuffle"],
            seed=batches["seed"],
            bucket_records=batches["bucket_records"],
            multiple=batches["multiple"],
        ),
        fingerprint=RunFingerprint(
            model=fingerprint["model"],
            architecture=fingerprint["architecture"],
            tokens=fingerprint["tokens"],
            sources=fingerprint["sources"],
            software=fingerprint["software"],
            held_out=fingerprint["held_out"],
            tuning=fingerprint["tuning"],
            shards=fingerprint["shards"],
        ),
    )


def _stored(checkpoint: Checkpoint) -> dict[str, Any]:
    progress, run = checkpoint.progress, checkpoint.run
    position, batches, fingerprint = progress.position, run.batches, run.fingerprint
    return {
        "version": CHECKPOINT_VERSION,
        "progress": {
            "step": progress.step,
            "position": {
                "epoch": position.epoch,
                "window": position.window,
                "steps": position.steps,
                "cursors": position.cursors,
            },
            "best_step": progress.best_step,
            "best_loss": progress.best_value,
            **({} if progress.plateau is None else {"plateau": progress.plateau}),
            **({"stream_stop_ids": progress.stream_stop_ids} if progress.stream_stop_ids else {}),
        },
        "run": {
            "id": run.id,
            "steps": run.steps,
            **({} if run.stop_ids is None else {"stop_ids": run.stop_ids}),
            **({} if run.chat_template is None else {"chat_template": run.chat_template}),
            "batches": {
                "records": batches.records,
                "tokens": batches.tokens,
                "row_tokens": batches.row_tokens,
                "shuffle": batches.shuffle,
                "seed": batches.seed,
                "bucket_records": batches.bucket_records,
                "multiple": batches.multiple,
            },
            "identity": {
                "model": fingerprint.model,
                "architecture": fingerprint.architecture,
                "tokens": fingerprint.tokens,
                "sources": fingerprint.sources,
                "software": fingerprint.software,
                "held_out": fingerprint.held_out,
                "tuning": fingerprint.tuning,
                "shards": fingerprint.shards,
            },
        },
        "files": checkpoint.files,
    }


def _unknown_fields(saved: Any, known: Any, prefix: str = "") -> list[str]:
    """The dotted names of what `saved` has and `known` lacks."""
    unknown: list[str] = []
    for key in saved if isinstance(saved, dict) else ():
        unknown += _unknown_fields(saved[key], known[key], f"{prefix}{key}.") if key in known else [prefix + key]
    return unknown
