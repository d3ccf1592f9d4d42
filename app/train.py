"""python -m app.train [+recipe=NAME] [overrides] [--multirun]"""

from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode

from app import cli
from app.config import Config


def main(config: Config) -> float | None:
    from app.training.start import run_job  # imports torch, which a mistake in the config need not wait for

    hydra = HydraConfig.get()
    if hydra.mode is not RunMode.MULTIRUN:
        return run_job(config, sweep=None)
    return run_job(config, sweep="-".join(Path(hydra.sweep.dir).parts[-2:]))


if __name__ == "__main__":
    cli.run(main, "config")
