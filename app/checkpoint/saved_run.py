"""A run's checkpoint with the settings that it belongs to, for the commands that only read it."""

from dataclasses import dataclass
from pathlib import Path

from app.checkpoint.folder import intact, newest_first
from app.checkpoint.manifest import Checkpoint
from app.checkpoint.outputs import Outputs
from app.config import Config
from app.messages import UserError


@dataclass(frozen=True)
class SavedRun:
    outputs: Outputs
    config: Config
    checkpoint: Checkpoint

    @classmethod
    def open(cls, run: str, step: str | None) -> "SavedRun":
        """`run` is a run's folder, or a checkpoint's inside it. Nothing is written, so the run may be under way."""
        folder = Path(run).expanduser().absolute()
        if (folder / "checkpoint.json").exists():
            folder, step = folder.parents[1], step or folder.name.removeprefix("step-")
        outputs = Outputs(folder)
        if not outputs.config.exists():
            raise UserError(f"{folder} is not a run's folder: it has no {outputs.config.name}.")
        return cls(outputs, outputs.saved_config(), _chosen(outputs, step))


def _chosen(outputs: Outputs, step: str | None) -> Checkpoint:
    folders = newest_first(outputs.checkpoints)
    if step in (None, "best"):
        if (newest := next(filter(None, map(intact, folders)), None)) is None:
            raise UserError(f"{outputs.folder} has no intact checkpoint.")
        if step is None:
            return newest
        if newest.progress.best_step is None:
            raise UserError(
                f"{outputs.folder} was not run with checkpoint.keep_best. Set export.step to a step's number."
            )
        step = str(newest.progress.best_step)
    wanted = outputs.checkpoint(int(step))
    if wanted not in folders:
        steps = ", ".join(str(int(folder.name.removeprefix("step-"))) for folder in reversed(folders)) or "none"
        raise UserError(f"{outputs.folder} has no checkpoint of step {int(step)}. Its steps: {steps}.")
    if (found := intact(wanted)) is None:
        raise UserError(f"The checkpoint of step {int(step)} cannot be read. Set another export.step.")
    return found
