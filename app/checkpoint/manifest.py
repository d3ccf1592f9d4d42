"""This module writes and reads checkpoint.json, in which a checkpoint describes itself.

The stored keys are spelt out here, so a field that is added in the code does not change the format. A later release may
add a field that an older reader can do without. Any other change needs a new version, and a reader for this one.
"""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from app.batching.sampler import Position, Step
from app.checkpoint.fingerprint import RunFingerprint
from app.config.batches import BatchSettings
from app.config.monitor import Evaluation, Monitor
from app.files import published_file
from app.messages import UserError, first_line, warn

CHECKPOINT_VERSION = 1
MANIFEST = "checkpoint.json"
RUN_MANIFEST = "run_manifest.json"
"""This manifest in a run's folder lists no files. It says what the results came from, even with no checkpoint."""
_POSITION = ("epoch", "window", "steps", "cursors")
_BATCHES = ("records", "tokens", "row_tokens", "shuffle", "seed", "bucket_records", "multiple")
_IDENTITY = ("model", "architecture", "tokens", "sources", "software", "held_out", "tuning", "shards")

Files = dict[str, tuple[int, str]]
"""This maps each file's name to its size and SHA-256."""


class Damaged(Exception):
    """A checkpoint's files are not as they were written."""


class Plateau(NamedTuple):
    """Early stopping tracks the monitored metric's best value, and how many evaluations since have not beaten it."""

    best: float
    evaluations: int = 0
    loss: float | None = None
    """This is the held-out loss beside `best`. A resume reads it from metrics.jsonl."""


@dataclass(frozen=True)
class Progress:
    step: int = 0
    position: Position = field(default_factory=Position)
    best: Evaluation | None = None
    best_saved: Evaluation | None = None
    """This is the best evaluation that has a checkpoint. It is worse than `best` if that one's checkpoint is gone."""
    comparable_from: int = 0
    """Evaluations before this step had other held-out data, other objective settings or another metric."""
    stream_stop_ids: tuple[int, ...] = ()
    """A stream has trained these stop tokens so far, and the export must list them."""
    plateau: Plateau | None = None

    @property
    def best_step(self) -> int | None:
        return None if self.best is None else self.best.step

    def after(self, step: Step, streamed: bool) -> "Progress":
        stop_ids = sorted({*self.stream_stop_ids, *step.corpus.stop_ids}) if streamed else ()
        return replace(self, step=self.step + 1, position=step.after, stream_stop_ids=tuple(stop_ids))

    def with_best(self, new: Evaluation, monitor: Monitor) -> "Progress":
        best = new if monitor.improves(new, self.best) else self.best
        return replace(self, best=best, best_saved=new if monitor.improves(new, self.best_saved) else self.best_saved)

    def with_plateau(self, new: Evaluation, monitor: Monitor) -> "Progress":
        old = self.plateau
        if old is None or monitor.improves(new, new._replace(value=old.best, loss=old.loss)):
            return replace(self, plateau=Plateau(new.value, 0, new.loss))
        return replace(self, plateau=old._replace(evaluations=old.evaluations + 1))

    def is_out_of(self, patience: int | None) -> bool:
        return patience is not None and self.plateau is not None and self.plateau.evaluations >= patience


@dataclass(frozen=True)
class Run:
    """These facts stay with a run from one start to the next."""

    id: str
    """W&B knows the run by the same id."""
    steps: int
    batches: BatchSettings
    fingerprint: RunFingerprint
    stop_ids: tuple[int, ...] | None = None
    """The data trains these stop tokens. With `chat_template`, they allow an export without the run's data."""
    chat_template: str | None = None
    """This is the text of `dataset.chat_template`."""
    first_steps: int | None = None
    """Under the `wsd` schedule, the warm-up stays a share of this length, which the run began with."""
    stable_steps: int | None = None
    """Under the `wsd` schedule, the decay begins after this step, whose checkpoint is kept."""


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    run: Run
    progress: Progress
    files: Files


def write_manifest(checkpoint: Checkpoint, name: str = MANIFEST) -> None:
    with published_file(checkpoint.folder / name) as partial:
        partial.write_text(json.dumps(_stored(checkpoint), indent=1), encoding="utf-8")


def read_manifest(folder: Path, quiet: bool = False, name: str = MANIFEST) -> Checkpoint:
    try:
        saved = json.loads((folder / name).read_bytes())
        if saved["version"] != CHECKPOINT_VERSION:
            raise UserError(
                f"{folder} has format version {saved['version']}, and this Spanloom reads version "
                f"{CHECKPOINT_VERSION}. Upgrade Spanloom."
            )
        files = {file: (size, digest) for file, (size, digest) in saved["files"].items()}
        checkpoint = Checkpoint(folder, _read_run(saved["run"]), _read_progress(saved["progress"]), files)
    except KeyError as error:
        raise Damaged(f"{name} lacks the field {error}") from None
    except (FileNotFoundError, ValueError, TypeError, AttributeError) as error:
        raise Damaged(f"{name} cannot be read ({first_line(error)})") from None
    if not quiet and (unknown := _unknown_fields(saved, _stored(checkpoint))):
        warn(
            f"{folder / name} has fields that this version of Spanloom does not use, probably from a later one: "
            f"{', '.join(unknown)}. The checkpoint is read without them."
        )
    return checkpoint


def _read_progress(saved: dict[str, Any]) -> Progress:
    return Progress(
        step=saved["step"],
        position=Position(**{key: saved["position"][key] for key in _POSITION}),
        best=None if saved["best_step"] is None else Evaluation(saved["best_step"], saved["best_loss"]),
        comparable_from=saved.get("comparable_from", 0),
        plateau=Plateau(*saved["plateau"]) if "plateau" in saved else None,
        stream_stop_ids=tuple(saved.get("stream_stop_ids", ())),
    )


def _read_run(saved: dict[str, Any]) -> Run:
    return Run(
        id=saved["id"],
        steps=saved["steps"],
        stop_ids=tuple(saved["stop_ids"]) if "stop_ids" in saved else None,
        chat_template=saved.get("chat_template"),
        first_steps=saved.get("first_steps"),
        stable_steps=saved.get("stable_steps"),
        batches=BatchSettings(**{key: saved["batches"][key] for key in _BATCHES}),
        fingerprint=RunFingerprint(**{key: saved["identity"][key] for key in _IDENTITY}),
    )


def _stored(checkpoint: Checkpoint) -> dict[str, Any]:
    progress, run = checkpoint.progress, checkpoint.run
    return {
        "version": CHECKPOINT_VERSION,
        "progress": {
            "step": progress.step,
            "position": {key: getattr(progress.position, key) for key in _POSITION},
            "best_step": progress.best_step,
            "best_loss": None if progress.best is None else progress.best.value,
            **({"comparable_from": progress.comparable_from} if progress.comparable_from else {}),
            **({} if progress.plateau is None else {"plateau": progress.plateau[:2]}),
            **({"stream_stop_ids": progress.stream_stop_ids} if progress.stream_stop_ids else {}),
        },
        "run": {
            "id": run.id,
            "steps": run.steps,
            **({} if run.stop_ids is None else {"stop_ids": run.stop_ids}),
            **({} if run.chat_template is None else {"chat_template": run.chat_template}),
            **({} if run.first_steps is None else {"first_steps": run.first_steps, "stable_steps": run.stable_steps}),
            "batches": {key: getattr(run.batches, key) for key in _BATCHES},
            "identity": {key: getattr(run.fingerprint, key) for key in _IDENTITY},
        },
        "files": checkpoint.files,
    }


def _unknown_fields(saved: Any, known: Any, prefix: str = "") -> list[str]:
    """Return the dotted names of the fields that `saved` has and `known` lacks."""
    unknown: list[str] = []
    for key in saved if isinstance(saved, dict) else ():
        unknown += _unknown_fields(saved[key], known[key], f"{prefix}{key}.") if key in known else [prefix + key]
    return unknown
