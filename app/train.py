"""python -m app.train [+recipe=NAME] [overrides] [--multirun]: fine-tune a model. Also: spanloom train."""

import functools
import os
from dataclasses import replace
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode

from app.checkpoint.outputs import Outputs
from app.cli import command
from app.cli.sweeping import sweeper_maximizes, swept_keys
from app.config import Config
from app.config.monitor import Monitor
from app.config.validation.run import validate_training
from app.launch.cluster import use_expandable_segments
from app.launch.sweep_jobs import JobFolders, JobSettings, SweepJob
from app.report.metrics import read_metrics, series
from app.report.sweep import Sweep


def run(config: Config, sweep: SweepJob | None = None) -> Outputs | None:
    validate_training(config)
    use_expandable_segments(os.environ)
    from app.launch.run import run_job  # imports torch, which a mistake in the config need not wait for

    return run_job(config, sweep)


def main(config: Config, sweep: Sweep, folders: JobFolders) -> float | None:
    """One of Hydra's jobs. Returns the last value of the monitored metric, with the sign that the sweeper needs."""
    hydra, monitor = HydraConfig.get(), Monitor.of(config.evaluation)
    if hydra.mode is not RunMode.MULTIRUN or config.train.dry_run:
        outputs = run(config)
    else:
        sweep_dir, settings = Path(hydra.sweep.dir), JobSettings.of(config, swept_keys())
        output_dir = folders.choose(Path(config.output_dir), settings)
        with sweep.job(sweep_dir, hydra.job.num, hydra.overrides.task, output_dir, monitor):
            outputs = run(
                replace(config, output_dir=str(output_dir)), SweepJob("-".join(sweep_dir.parts[-2:]), settings)
            )
    values = [] if outputs is None else series(read_metrics(outputs.metrics)[0], monitor.key)[1]
    if not values:
        return None
    return values[-1] if monitor.maximized == sweeper_maximizes() else -values[-1]


if __name__ == "__main__":
    with Sweep() as jobs:
        command.run(functools.partial(main, sweep=jobs, folders=JobFolders()), "config", __doc__)
