"""python -m app.train [+recipe=NAME] [overrides] [--multirun]: fine-tune a model. Also: spanloom train."""

import functools
import os
import sys
from dataclasses import replace
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode

from app.checkpoint.outputs import Outputs
from app.cli import command
from app.cli.passwords import hide_saved_password, with_password_in_environment
from app.cli.sweeping import sweeper_maximizes, swept_keys
from app.config import Config
from app.config.monitor import Monitor
from app.config.validation.generation import warn_of_unused_generation
from app.config.validation.run import validate_training
from app.launch.cluster import use_expandable_segments
from app.launch.sweep_jobs import JobFolders, JobSettings, SweepJob
from app.messages import warn
from app.report.sweep import Entry, JobResult, Sweep


def run(config: Config, sweep: SweepJob | None = None) -> Outputs | None:
    validate_training(config)
    warn_of_unused_generation(config.generation, "app.train")
    use_expandable_segments(os.environ)
    from app.launch.run import run_job  # imports torch, which a mistake in the config need not wait for

    return run_job(config, sweep)


def main(config: Config, sweep: Sweep, folders: JobFolders) -> float | None:
    """Run one Hydra job, and return its value of the monitored metric with the sign that the sweeper needs."""
    hide_saved_password(config.logger.uri)
    if HydraConfig.get().mode is RunMode.MULTIRUN and not config.train.dry_run:
        result = _run_in_sweep(config, sweep, folders)
    else:
        result = _result(config, run(config))
    if (score := result.score(result.monitor)) is None:
        return None
    return score.value if result.monitor.maximized == sweeper_maximizes() else -score.value


def _run_in_sweep(config: Config, sweep: Sweep, folders: JobFolders) -> JobResult:
    from app.checkpoint.resume import OtherRun  # imports torch

    hydra = HydraConfig.get()
    wanted = Path(config.output_dir)
    job = SweepJob("-".join(Path(hydra.sweep.dir).parts[-2:]), JobSettings.of(config, swept_keys()))
    entry = Entry(hydra.job.num, list(hydra.overrides.task), wanted, _result(config, None))
    sweep.add(Path(hydra.sweep.dir), entry)
    while True:
        entry.folder = folders.choose(wanted, job.settings)
        if wanted.name == str(hydra.job.num):  # a job is known by its folder's number, in every repeat of the sweep
            entry.number = int(entry.folder.name)
        try:
            entry.result = _result(config, run(replace(config, output_dir=str(entry.folder)), job))
            return entry.result
        except OtherRun as other:
            warn(f"The run in {entry.folder} is not used, because {other.reason}. This job takes another folder.")


def _result(config: Config, outputs: Outputs | None) -> JobResult:
    if outputs is None:
        return JobResult(Monitor.of(config.evaluation))
    from app.checkpoint.folder import latest_manifest  # imports torch

    has_best = outputs.best_model.exists() and config.checkpoint.keep_best is not False
    manifest = latest_manifest(outputs) if has_best else None
    best_step = None if manifest is None else manifest.progress.best_step
    # config.yaml has the direction that was found for a user's own metric.
    result = JobResult(Monitor.of(outputs.saved_config().evaluation), outputs.lines(), best_step)
    if config.checkpoint.keep_best and best_step is None:
        warn(f"{outputs.folder} has no best_model/, so a sweep counts its last evaluation.")
    return result


if __name__ == "__main__":
    sys.argv[1:] = with_password_in_environment(sys.argv[1:])
    with Sweep() as jobs:
        command.run(functools.partial(main, sweep=jobs, folders=JobFolders()), "config", __doc__)
