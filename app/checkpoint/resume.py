"""Where a job starts: at step 1, or after the newest intact checkpoint in its folder, if that is this run's."""

import os
import secrets
from dataclasses import dataclass, replace
from pathlib import Path

from app.atomic import set_aside
from app.batching.sampler import count_steps
from app.checkpoint.fingerprint import MONITOR, Digest, RunFingerprint, changes
from app.checkpoint.folder import intact, newest_first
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


@dataclass(frozen=True)
class StartState:
    """What the leading process decides for all ranks."""

    outputs: Outputs
    run: Run
    progress: Progress
    execution: Execution


def find_start(
    config: ResolvedConfig, data: Corpus | Stream, fingerprint: RunFingerprint, outputs: Outputs, in_sweep: bool
) -> tuple[Run, Progress]:
    """A refusal leaves the folder as it is."""
    batches = config.batches
    start, damaged = _newest_intact(outputs.checkpoints)
    if start is None:
        steps = count_steps(data, batches, config.length)
        if outputs.model.exists():
            refusal = Finished if outputs.last_step() == steps or outputs.stopped_early() else UserError
            raise refusal(f"{outputs.folder} holds a finished run. Set another output_dir, or delete it.")
        if damaged:
            raise UserError(f"All checkpoints are damaged. To start again from step 1, delete {outputs.checkpoints}.")
        return Run(_new_id(in_sweep), steps, batches, fingerprint), Progress()

    if config.given.train.row_tokens is None and batches.tokens is not None and batches.bucket_records is None:
        # The collator chose the rows for which the epochs are packed. They stay the same if the collator changes.
        batches = replace(batches, row_tokens=start.run.batches.row_tokens)
    _require_same_run(start, fingerprint, batches, config.checkpoint.keep_best)
    _require_shards(start.run.fingerprint, fingerprint, config.data.common.skip_missing_shards)
    run = Run(start.run.id, count_steps(data, batches, config.length), batches, fingerprint)
    changed = fingerprint.tuning_changes(start.run.fingerprint)
    comparable = not any(change.startswith(("objective.", MONITOR)) for change in changed)
    progress = start.progress
    if not comparable or fingerprint.held_out != start.run.fingerprint.held_out or config.evaluation.patience is None:
        progress = replace(progress, plateau=None)
    if outputs.model.exists() and progress.is_out_of(config.evaluation.patience):
        raise Finished(
            f"{outputs.folder} holds a finished run, which stopped early after step {progress.step}. To continue it, "
            "raise evaluation.patience. Otherwise set another output_dir, or delete it."
        )
    _require_steps_left(start, run.steps, outputs)

    for folder in damaged:
        set_aside(folder, folder.name + "{}.damaged")
    say(f"Resuming after step {start.progress.step}, from {start.folder}.")
    if run.steps != start.run.steps:
        warn(f"The run had {start.run.steps} steps. From here, its learning rate follows the schedule for {run.steps}.")
    if changed:
        warn(f"Changed since the checkpoint, and used from here on: {'; '.join(changed)}.")
    return run, _with_usable_best(progress, outputs, config.checkpoint.keep_best, comparable)


def _new_id(in_sweep: bool) -> str:
    given, own = os.environ.get("WANDB_RUN_ID"), secrets.token_hex(4)
    if not given:
        return own
    return f"{given}-{own}" if in_sweep else given


def _newest_intact(root: Path) -> tuple[Checkpoint | None, list[Path]]:
    """With the newer ones that are not."""
    damaged: list[Path] = []
    for folder in newest_first(root):
        if folder.name == Outputs.checkpoint_name(0):
            break  # the original weights, kept as the best so far
        if found := intact(folder):
            return found, damaged
        damaged.append(folder)
    return None, damaged


def _require_same_run(start: Checkpoint, new: RunFingerprint, batches: BatchSettings, keep_best: bool) -> None:
    old = start.run.fingerprint
    before, now = ({key: getattr(b, name) for name, key in _BATCH_KEYS.items()} for b in (start.run.batches, batches))
    different = new.model_changes(old) + changes(before, now)
    if not new.has_same_tokens(old):
        causes = new.source_changes(old)
        if new.software == old.software:
            different += causes or ["the data set's tokens"]
        else:
            # Another version of tokenizers may write the same rules differently.
            different += [cause for cause in causes if cause != Digest.tokenizer]
    different += [f"the new or changed shard {shard}" for shard in sorted({*new.shards} - {*old.shards})[:3]]
    if new.held_out != old.held_out and keep_best and start.progress.best_step is not None:
        different.append("the held-out data, by which checkpoint.keep_best compares")
    if different:
        raise UserError(
            f"{start.folder} belongs to another run. What differs:\n"
            + "".join(f"  {change}\n" for change in different)
            + "To resume, undo that. To start a new run, set another output_dir."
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


def _require_steps_left(start: Checkpoint, steps: int, outputs: Outputs) -> None:
    done = start.progress.step
    if outputs.model.exists() and steps <= (finished := max(outputs.last_step(), done)):
        raise (Finished if steps == finished else UserError)(
            f"{outputs.folder} holds a finished run of {finished} steps. To continue it, raise train.max_steps "
            "or train.epochs. Otherwise set another output_dir, or delete it."
        )
    if steps < done:
        raise UserError(f"The run is at step {done} already, and is now set to {steps}. Add train.max_steps={done}.")


def _with_usable_best(progress: Progress, outputs: Outputs, keep_best: bool, comparable: bool) -> Progress:
    if progress.best_step is None:
        return progress
    if not keep_best:
        warn(f"checkpoint.keep_best is now off, so the best checkpoint, of step {progress.best_step}, may be pruned.")
    elif not comparable:
        warn(
            "The objective's settings or the monitored metric have changed, so earlier evaluations are not comparable. "
            f"checkpoint.keep_best starts again, and the checkpoint of step {progress.best_step} may be pruned."
        )
    elif progress.best_step == progress.step or intact(outputs.checkpoint(progress.best_step)):
        return progress
    return replace(progress, best_step=None, best_value=None)
