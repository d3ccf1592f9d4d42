"""A run under `optimizer.schedule=wsd` is lengthened from the end of its stable phase, and not from its decay."""

from dataclasses import replace

from app.checkpoint.folder import intact, newest_first
from app.checkpoint.manifest import Checkpoint, Run
from app.checkpoint.outputs import Outputs
from app.config import OptimizerConfig, Schedule
from app.config.schedule import Phases, decay_steps
from app.files import set_aside
from app.messages import say, warn


def with_phases(run: Run, config: OptimizerConfig, earlier: Run | None = None) -> Run:
    """Record where the stable phase ends. The warm-up stays as it was at the `earlier` start, whatever the length."""
    if config.schedule is not Schedule.wsd:
        return run
    first_steps = run.steps if earlier is None else earlier.first_steps or earlier.steps
    phases = Phases.of(config, run.steps, first_steps)
    left = max(run.steps - phases.stable, 0)
    if left < (wanted := decay_steps(config, run.steps)):
        warn(
            f"A warm-up of {phases.warmup} step(s) leaves {left} for the decay, where optimizer.decay_ratio asks for "
            f"{wanted}. Shorten either, or lengthen the run."
        )
    if earlier is not None and earlier.steps != run.steps and phases.warmup != Phases.of(config, run.steps).warmup:
        say(f"The warm-up stays as the run began, as if with optimizer.warmup_steps={phases.warmup}.")
    return replace(run, first_steps=first_steps, stable_steps=phases.stable)


def before_decay(newest: Checkpoint, run: Run, outputs: Outputs) -> Checkpoint:
    """Return the checkpoint that `run` goes on from, and set aside any newer ones."""
    stable = newest.run.stable_steps
    if stable is None or run.stable_steps is None or run.steps <= newest.run.steps or newest.progress.step <= stable:
        return newest
    folder = outputs.checkpoint(stable)
    moves_earlier = run.stable_steps < stable
    found = intact(folder) if stable and folder.exists() and not moves_earlier else None
    if found is None:
        reason = "the new decay begins even earlier" if moves_earlier else "that step has no checkpoint"
        warn(
            f"The learning rate has been decaying since step {stable}, and {reason}. The run goes on from the decayed "
            "weights, so it will differ from one that was this long from the start."
        )
        return newest
    for decayed in newest_first(outputs.checkpoints):
        if decayed == folder:
            break
        set_aside(decayed, decayed.name + "{}.decayed")
    say(
        f"The run goes back to step {stable}, the end of its stable phase. The later checkpoints are renamed to "
        "*.decayed, and you may delete them."
    )
    return found
