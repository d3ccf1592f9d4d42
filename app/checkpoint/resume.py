"""A job starts at step 1, or after the newest intact checkpoint in its folder, if that belongs to this run."""

import os
import secrets
from dataclasses import dataclass, replace
from pathlib import Path

from app.batching.sampler import count_steps
from app.checkpoint.best import resumed_progress
from app.checkpoint.extension import before_decay, with_phases
from app.checkpoint.fingerprint import MONITOR, Digest, RunFingerprint, changes
from app.checkpoint.folder import intact, latest_manifest, newest_first, set_aside_damaged
from app.checkpoint.manifest import Checkpoint, Progress, Run
from app.checkpoint.outputs import Outputs
from app.config.batches import BatchSettings
from app.config.execution import Execution
from app.config.resolved import ResolvedConfig
from app.data.corpus import Corpus
from app.data.sources.shards import SKIP_FIX
from app.data.stream import Stream
from app.messages import UserError, say, warn

_BATCH_KEYS = {
    "records": "train.batch_size",
    "tokens": "train.batch_tokens",
    "row_tokens": "train.row_tokens",
    "shuffle": "train.shuffle",
    "seed": "train.seed",
    "bucket_records": "train.bucket_records",
    "multiple": "train.batch_multiple",
}


class Finished(UserError):
    """The folder holds this very run, and it has no step left. To a sweep that is no mistake."""


class OtherRun(UserError):
    """The folder holds a run that this job can neither resume nor take for its own. A sweep moves to another folder."""

    def __init__(self, message: str, reason: str) -> None:
        super().__init__(message)
        self.reason = reason


@dataclass(frozen=True)
class StartState:
    """The leading process decides this state for all ranks."""

    outputs: Outputs
    run: Run
    progress: Progress
    execution: Execution


def find_start(
    config: ResolvedConfig, data: Corpus | Stream, fingerprint: RunFingerprint, outputs: Outputs, in_sweep: bool
) -> tuple[Run, Progress]:
    """Return the run and the progress to start from. A refusal leaves the folder as it is."""
    batches = config.batches
    keep_best = bool(config.checkpoint.keep_best)
    start, damaged = _newest_intact(outputs.checkpoints)
    if start is None:
        steps = count_steps(data, batches, config.length)
        if outputs.model.exists():
            message = f"{outputs.folder} holds a finished run. Set another output_dir, or delete it."
            if outputs.last_step() != steps and not outputs.stopped_early():
                raise OtherRun(message, "it has another number of steps, and no checkpoint to continue from")
            raise _finished(message, outputs, fingerprint)
        if damaged:
            raise UserError(f"All checkpoints are damaged. To start again from step 1, delete {outputs.checkpoints}.")
        return with_phases(Run(_new_id(in_sweep), steps, batches, fingerprint), config.optimizer), Progress()

    if config.given.train.row_tokens is None and batches.tokens is not None and batches.bucket_records is None:
        # The collator chose the rows for which the epochs are packed. They stay the same if the collator changes.
        batches = replace(batches, row_tokens=start.run.batches.row_tokens)
    _require_same_run(start, fingerprint, batches, keep_best)
    _require_shards(start.run.fingerprint, fingerprint, config.data.common.skip_missing_shards)
    run = Run(start.run.id, count_steps(data, batches, config.length), batches, fingerprint)
    comparable = not _changed_results(start.run.fingerprint, fingerprint)
    if outputs.model.exists() and start.progress.is_out_of(config.evaluation.patience) and (comparable or in_sweep):
        message = (
            f"{outputs.folder} holds a finished run, which stopped early after step {start.progress.step}. To continue "
            "it, raise evaluation.patience. Otherwise set another output_dir, or delete it."
        )
        raise _finished(message, outputs, fingerprint)
    _require_steps_left(start, run, outputs)

    for folder in damaged:
        set_aside_damaged(folder)
    earlier = start.run
    run = with_phases(run, config.optimizer, earlier)
    start = before_decay(start, run, outputs)
    say(f"Resuming after step {start.progress.step}, from {start.folder}.")
    if run.steps != earlier.steps:
        warn(f"The run had {earlier.steps} steps. From here, its learning rate follows the schedule for {run.steps}.")
    if changed := fingerprint.tuning_changes(start.run.fingerprint):
        warn(f"Changed since the checkpoint, and used from here on: {'; '.join(changed)}.")
    return run, resumed_progress(start, fingerprint, outputs, config.evaluation, keep_best)


def _new_id(in_sweep: bool) -> str:
    given, own = os.environ.get("WANDB_RUN_ID"), secrets.token_hex(4)
    if not given:
        return own
    return f"{given}-{own}" if in_sweep else given


def _newest_intact(root: Path) -> tuple[Checkpoint | None, list[Path]]:
    """Return the newest intact checkpoint, and the folders of the newer, damaged ones."""
    damaged: list[Path] = []
    for folder in newest_first(root):
        if folder.name == Outputs.checkpoint_name(0):
            break  # the original weights, kept as the best so far
        if found := intact(folder):
            return found, damaged
        damaged.append(folder)
    return None, damaged


def _changed_training(old: RunFingerprint, new: RunFingerprint) -> list[str]:
    """Return how the model and the training data differ."""
    different = new.model_changes(old)
    if not new.has_same_tokens(old):
        causes = new.source_changes(old)
        if new.software == old.software:
            different += causes or ["the data set's tokens"]
        else:
            # Another version of tokenizers may write the same rules differently.
            different += [cause for cause in causes if cause != Digest.tokenizer]
    return different + [f"the new or changed shard {shard}" for shard in sorted({*new.shards} - {*old.shards})[:3]]


def _changed_results(old: RunFingerprint, new: RunFingerprint) -> list[str]:
    """Return the changes that a run can resume with, but under which its evaluations would have been different."""
    different = [change for change in new.tuning_changes(old) if change.startswith(("objective.", MONITOR))]
    return different + ["the held-out data"] * (new.held_out != old.held_out)


def _finished(message: str, outputs: Outputs, new: RunFingerprint) -> UserError:
    """Return `Finished` only if the folder's results are known to come from this job's model and data."""
    if (manifest := latest_manifest(outputs)) is None:
        return OtherRun(message, "nothing in it records which model and data it was trained on")
    old = manifest.run.fingerprint
    different = _changed_training(old, new) + _changed_results(old, new)
    different += [f"the missing shard {shard}" for shard in sorted({*old.shards} - {*new.shards})[:3]]
    return OtherRun(message, f"it differs in {'; '.join(different)}") if different else Finished(message)


def _require_same_run(start: Checkpoint, new: RunFingerprint, batches: BatchSettings, keep_best: bool) -> None:
    old = start.run.fingerprint
    before, now = ({key: getattr(b, name) for name, key in _BATCH_KEYS.items()} for b in (start.run.batches, batches))
    different = _changed_training(old, new) + changes(before, now)
    if new.held_out != old.held_out and keep_best and start.progress.best_step is not None:
        different.append("the held-out data, by which checkpoint.keep_best compares")
    if different:
        raise OtherRun(
            f"{start.folder} belongs to another run. What differs:\n"
            + "".join(f"  {change}\n" for change in different)
            + "To resume, undo that. To start a new run, set another output_dir.",
            f"it differs in {'; '.join(different)}",
        )
    if not new.has_same_tokens(old):
        warn("An upgrade since the checkpoint has changed how the same data is tokenized. The new tokens are used.")
    if new.held_out != old.held_out:
        warn("The held-out data has changed since the checkpoint, so earlier evaluations are not comparable.")


def _require_shards(old: RunFingerprint, new: RunFingerprint, skip: bool) -> None:
    if missing := sorted({*old.shards} - {*new.shards}):
        problem = f"{len(missing)} of the checkpoint's shards are missing, such as {missing[0]}."
        if not skip:
            raise UserError(f"{problem} {SKIP_FIX}")
        warn(problem)


def _require_steps_left(start: Checkpoint, run: Run, outputs: Outputs) -> None:
    done = start.progress.step
    steps = run.steps
    if outputs.model.exists() and steps <= (finished := max(outputs.last_step(), done)):
        message = (
            f"{outputs.folder} holds a finished run of {finished} steps. To continue it, raise train.max_steps "
            "or train.epochs. Otherwise set another output_dir, or delete it."
        )
        raise _finished(message, outputs, run.fingerprint) if steps == finished else UserError(message)
    if steps < done:
        raise UserError(f"The run is at step {done} already, and is now set to {steps}. Add train.max_steps={done}.")
