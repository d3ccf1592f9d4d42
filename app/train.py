"""python -m app.train [+recipe=NAME] [overrides] [--multirun]"""

import os
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode

from app.cli import command
from app.config import Config
from app.config.validation.run import validate_training
from app.launch.cluster import use_expandable_segments
from app.report.sweep import Sweep


def main(config: Config, sweep: Sweep) -> float | None:
    """Returns the last held-out loss, for a sweeper to minimise."""
    validate_training(config)
    use_expandable_segments(os.environ)
    from app.launch.run import run_job  # imports torch, which a mistake in the config need not wait for

    hydra = HydraConfig.get()
    if hydra.mode is not RunMode.MULTIRUN:
        return run_job(config, sweep=None)
    name = "-".join(Path(hydra.sweep.dir).parts[-2:])
    if config.train.dry_run:
        return run_job(config, name)
    with sweep.job(Path(hydra.sweep.dir), hydra.job.num, hydra.overrides.task, Path(config.output_dir).expanduser()):
        return run_job(config, name)


if __name__ == "__main__":
    with Sweep() as jobs:
        command.run(lambda config: main(config, jobs), "config", __doc__)
