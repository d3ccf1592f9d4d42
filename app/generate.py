"""python -m app.generate dataset.path=FILE [overrides]: sample, score and keep answers. Also: spanloom generate."""

import os
from collections.abc import Sequence
from pathlib import Path

from app.cli import command
from app.cli.sampling_settings import USED_BY_BOTH, sampling_config
from app.config import Config
from app.launch.cluster import use_expandable_segments

_USED = (*USED_BY_BOTH, "output_dir", "dataset", "parallel", "generation", "evaluation.pattern", "train.kernels")


def complete(config: Config, overrides: Sequence[str]) -> Config:
    return sampling_config(config, overrides, "app.generate", _USED)


def run(config: Config) -> tuple[Path, dict[str, float]]:
    """Generate, and return the path of generations.jsonl and the summary."""
    use_expandable_segments(os.environ)
    from app.launch.generating import generate_job  # imports torch, which a mistake in the config need not wait for

    return generate_job(config)


def main(config: Config) -> None:
    run(config)


if __name__ == "__main__":
    command.run(main, "config", __doc__, complete)
