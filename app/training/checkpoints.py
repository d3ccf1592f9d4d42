"""The checkpoints/ folder: what each checkpoint says of itself, which are whole, and which are kept."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from app.batching.steps import BatchSettings, Position
from app.digests import file_digests
from app.messages import UserError, first_line
from app.training.durable import remove
from app.training.identity import Identity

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
    identity: Identity


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    run: Run
    progress: Progress
    files: Files

    @classmethod
    def read(cls, folder: Path) -> "Checkpoint":
        try:
            saved = json.loads((folder / MANIFEST).read_bytes())
            if saved["version"] != CHECKPOINT_VERSION:
                raise UserError(
                    f"{folder} has format version {saved['version']}, and this Spanloom reads version "
                    f"{CHECKPOINT_VERSION}. Upgrade Spanloom."
                )
            run, progress = saved["run"], saved["progress"]
            return cls(
                folder,
                Run(**run | {"batches": BatchSettings(**run["batches"]), "identity": Identity(**run["identity"])}),
                Progress(**progress | {"position": Position(**progress["position"])}),
                {name: (size, digest) for name, (size, digest) in saved["files"].items()},
            )
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise Damaged(f"{MANIFEST} cannot be read ({first_line(error)})") from None

    def write(self) -> None:
        saved = {"version": CHECKPOINT_VERSION, "progress": asdict(self.progress), "run": asdict(self.run)}
        (self.folder / MANIFEST).write_text(json.dumps(saved | {"files": self.files}, indent=1), encoding="utf-8")

    def verify(self) -> None:
        for name, (size, _) in self.files.items():
            if not (path := self.folder / name).is_file():
                raise Damaged(f"{name} is missing")
            if path.stat().st_size != size:
                raise Damaged(f"{name} has {path.stat().st_size:,} of its {size:,} bytes")
        for name, found in describe([self.folder / name for name in self.files]).items():
            if found != self.files[name]:
                raise Damaged(f"the contents of {name} have changed")


def describe(paths: Sequence[Path]) -> Files:
    return {path.name: (path.stat().st_size, digest) for path, digest in zip(paths, file_digests(paths), strict=True)}


def folder_of(root: Path, step: int) -> Path:
    return root / f"step-{step:08d}"


def newest_first(root: Path) -> list[Path]:
    return sorted((path for path in root.glob("step-*") if re.fullmatch(r"step-\d+", path.name)), reverse=True)


def prune(root: Path, keep: int, best_step: int | None) -> None:
    for folder in newest_first(root)[keep:]:
        if best_step is None or folder != folder_of(root, best_step):
            remove(folder)
