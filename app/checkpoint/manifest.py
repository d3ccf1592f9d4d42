"""checkpoint.json: what a checkpoint says of itself.

The stored keys are spelt out here, so renaming a field in the code does not change the format. A later release may
add a field that an older reader can do without. Any other change needs a new version, and a reader for this one.
"""

import json
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from app.batching.sampler import Position, Step
from app.checkpoint.fingerprint import RunFingerprint
from app.config.batches import BatchSettings
from app.messages import UserError, first_line, warn

CHECKPOINT_VERSION = 1
MANIFEST = "checkpoint.json"

Files = dict[str, tuple[int, str]]
"""Each file's size and SHA-256, by name."""


class Damaged(Exception):
    """A checkpoint's files are not as they were written."""


@dataclass(frozen=True)
class Progress:
    step: int = 0
    position: Position = field(default_factory=Position)
    best_step: int | None = None
    best_loss: float | None = None
    stream_stop_ids: tuple[int, ...] = ()
    """The stop tokens that a stream has trained so far, which the export must list."""

    def after(self, step: Step, streamed: bool) -> "Progress":
        stop_ids = sorted({*self.stream_stop_ids, *step.corpus.stop_ids}) if streamed else ()
        return replace(self, step=self.step + 1, position=step.after, stream_stop_ids=tuple(stop_ids))

    def evaluated(self, loss: float) -> "Progress":
        better = loss < (math.inf if self.best_loss is None else self.best_loss)
        return replace(self, best_step=self.step, best_loss=loss) if better else self


@dataclass(frozen=True)
class Run:
    """What stays with a run from one start to the next."""

    id: str
    """Also its id in W&B."""
    steps: int
    batches: BatchSettings
    fingerprint: RunFingerprint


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
        best_loss=saved["best_loss"],
        stream_stop_ids=tuple(saved.get("stream_stop_ids", ())),
    )


def _read_run(saved: dict[str, Any]) -> Run:
    batches, fingerprint = saved["batches"], saved["identity"]
    return Run(
        id=saved["id"],
        steps=saved["steps"],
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
            "best_loss": progress.best_loss,
            **({"stream_stop_ids": progress.stream_stop_ids} if progress.stream_stop_ids else {}),
        },
        "run": {
            "id": run.id,
            "steps": run.steps,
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
