"""python -m app.evaluate [overrides]: score a model, an adapter or a checkpoint. Also: spanloom evaluate."""

import os
from dataclasses import replace
from pathlib import Path

from app.checkpoint.outputs import Outputs
from app.cli import command
from app.cli.composition import preset, refuse_unused
from app.config import Config
from app.launch.cluster import use_expandable_segments

# A training recipe may be given whole, so its settings for training are let through. These would be taken to act.
_UNUSED = ("logger", "train.dry_run")


def run(config: Config) -> Outputs:
    refuse_unused(config, "app.evaluate", _UNUSED)
    usual, model, dataset = preset(), config.model, config.dataset
    if (Path(model.name_or_path).expanduser() / "checkpoint.json").exists():
        config = replace(config, model=usual.model, export=replace(config.export, run=model.name_or_path))
    if dataset.eval_path and (dataset.path, dataset.eval_split) == (usual.dataset.path, usual.dataset.eval_split):
        # That slice and that shuffle are the bundled sample's.
        config = replace(config, dataset=replace(dataset, eval_split=None, shuffle_seed=None))
    use_expandable_segments(os.environ)
    from app.launch.evaluating import evaluate_job  # imports torch, which a mistake in the config need not wait for

    base = config.model.name_or_path
    return evaluate_job(config, None if base == usual.model.name_or_path else base)


def main(config: Config) -> None:
    run(config)


if __name__ == "__main__":
    command.run(main, "config", __doc__)
