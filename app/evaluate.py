"""python -m app.evaluate [overrides]: score a model, an adapter or a checkpoint. Also: spanloom evaluate."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from app.checkpoint.earlier_start import open_run
from app.checkpoint.outputs import Outputs
from app.cli import command
from app.cli.composition import named_keys, refuse_unused
from app.cli.saved_settings import to_evaluate
from app.config import Config
from app.config.validation.generation import GREEDY, warn_of_unused_generation
from app.launch.cluster import use_expandable_segments
from app.messages import UserError

# A whole training recipe may be given, so training settings are ignored. A user would expect these to have an effect.
_UNUSED = ("logger", "train.dry_run")


def complete(config: Config, overrides: Sequence[str]) -> Config:
    """Take the settings of the run in `export.run`, or of the one whose checkpoint `model.name_or_path` names."""
    if given := next((own.partition("=")[0] for own in overrides if own.lstrip("+").startswith("generation.")), None):
        raise UserError(f"{given} does not apply to app.evaluate. {GREEDY} Remove it.")
    named, model = named_keys(config, overrides), config.model
    if config.export.run is None and (Path(model.name_or_path).expanduser() / "checkpoint.json").exists():
        config = replace(config, export=replace(config.export, run=model.name_or_path))
        named.discard("model.name_or_path")
    if config.export.run is not None:
        return to_evaluate(config, open_run(config.export.run)[1], named)
    if config.export.step is not None:
        raise UserError("export.step chooses among a run's checkpoints. Name the run with export.run, or remove it.")
    if config.dataset.eval_path is not None and "dataset.shuffle_seed" not in named:
        config = replace(config, dataset=replace(config.dataset, shuffle_seed=None))  # it is the bundled sample's
    return config


def run(config: Config) -> Outputs:
    refuse_unused(config, "app.evaluate", _UNUSED)
    warn_of_unused_generation(config.generation, "app.evaluate")
    use_expandable_segments(os.environ)
    from app.launch.evaluating import evaluate_job  # imports torch, which a mistake in the config need not wait for

    return evaluate_job(config)


def main(config: Config) -> None:
    run(config)


if __name__ == "__main__":
    command.run(main, "config", __doc__, complete)
