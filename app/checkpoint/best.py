"""A resumed run compares its evaluations with those of its earlier starts, for `keep_best` and early stopping."""

from dataclasses import replace

from app.checkpoint.fingerprint import MONITOR, RunFingerprint
from app.checkpoint.folder import intact, set_aside_damaged
from app.checkpoint.manifest import Checkpoint, Progress
from app.checkpoint.outputs import Outputs
from app.config import EvaluationConfig
from app.config.monitor import Evaluation, Monitor
from app.messages import say, warn


def resumed_progress(
    start: Checkpoint, new: RunFingerprint, outputs: Outputs, settings: EvaluationConfig, keep_best: bool
) -> Progress:
    """Return the checkpoint's progress, with the best evaluation and the plateau that hold under today's settings."""
    progress = start.progress
    old = start.run.fingerprint
    key, mode, *_ = new.tuning[MONITOR]
    monitor = Monitor(key, mode == "max")
    changed = new.tuning_changes(old)
    new_metric = any(change.startswith(MONITOR) for change in changed)
    new_task = new.held_out != old.held_out or any(change.startswith("objective.") for change in changed)
    if progress.best is not None and not keep_best:
        warn(f"checkpoint.keep_best is now off, so the best checkpoint, of step {progress.best_step}, may be pruned.")
    if new_task or (new_metric and (progress.best is not None or not _generates_as_before(outputs, settings))):
        if keep_best:
            pruned = "" if progress.best is None else f", and the checkpoint of step {progress.best_step} may be pruned"
            warn(
                "The objective's settings, the held-out data or the monitored metric have changed, so earlier "
                f"evaluations are not comparable. checkpoint.keep_best starts again{pruned}."
            )
        return replace(progress, best=None, best_saved=None, plateau=None, comparable_from=progress.step + 1)

    steps = range(progress.comparable_from, progress.step + 1)
    earlier = [found for found in monitor.evaluations(outputs.lines()) if found.step in steps]
    plateau = None if new_metric or settings.patience is None else progress.plateau
    if plateau is not None and len(earlier) > plateau.evaluations:
        plateau = plateau._replace(loss=earlier[-1 - plateau.evaluations].loss)
    if not keep_best:
        return replace(progress, best=None, best_saved=None, plateau=plateau)
    if progress.best is not None and progress.best.step not in {found.step for found in earlier}:
        earlier.append(progress.best)
    return _with_best_of(earlier, replace(progress, plateau=plateau), outputs, monitor)


def _generates_as_before(outputs: Outputs, now: EvaluationConfig) -> bool:
    """Tell whether the last start measured each metric as this one will, whichever of them it monitored."""
    if not outputs.config.exists():
        return False
    before = outputs.saved_config().evaluation
    return (before.pattern, before.records, before.max_new_tokens) == (now.pattern, now.records, now.max_new_tokens)


def _with_best_of(earlier: list[Evaluation], progress: Progress, outputs: Outputs, monitor: Monitor) -> Progress:
    """The best evaluation stays the one to beat even if its checkpoint is gone."""
    ranked = sorted((found for found in earlier if monitor.improves(found, None)), key=monitor.order)
    if not ranked:
        return replace(progress, best=None, best_saved=None)
    best = ranked[0]

    def is_saved(found: Evaluation) -> bool:
        folder = outputs.checkpoint(found.step)
        if found.step != progress.step and folder.exists() and not intact(folder):
            set_aside_damaged(folder)
        return folder.exists() or (found is best and found.step == 0)  # the original weights can be saved again

    saved = next(filter(is_saved, ranked), None)
    so_far = f"So far, step {best.step} has the best {monitor.key}, {best.value:.4f}"
    if saved is not best:
        warn(f"{so_far}, but its checkpoint is gone. best_model/ is written only if a later step beats it.")
    elif best.step != progress.best_step:
        say(f"{so_far}. Its weights are kept.")
    return replace(progress, best=best, best_saved=saved)
