"""python -m app.export export.run=FOLDER output_dir=FOLDER: write a checkpoint as a model. Also: spanloom export."""

from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path

from app.checkpoint.earlier_start import open_run
from app.cli import command
from app.cli.composition import named_keys, refuse_unused
from app.cli.saved_settings import moved_base
from app.config import Config
from app.messages import UserError

_USED = ["version", "output_dir", "export", "lora.merge", "dataset.chat_template"]
_USED += ["model.name_or_path", "model.revision", "model.tokenizer"]


def complete(config: Config, overrides: Sequence[str]) -> Config:
    """Take the run's own base and `export.dtype`, unless the user has named others."""
    if config.export.run is None:
        raise UserError("Name the run whose checkpoint to export. Add export.run=FOLDER.")
    everything = [field.name for field in fields(Config)]
    refuse_unused(config, "app.export, which takes the run's own settings", everything, _USED)
    saved, named = open_run(config.export.run)[1], named_keys(config, overrides)
    export = config.export if "export.dtype" in named else replace(config.export, dtype=saved.export.dtype)
    lora = replace(saved.lora, merge=config.lora.merge)
    if not lora.merge and (lora.rank is None or saved.model.random_init):
        raise UserError(f"{config.export.run} trained no adapter that could be loaded alone. Remove lora.merge=false.")
    return replace(config, model=moved_base(config.model, saved.model, named), lora=lora, export=export)


def run(config: Config) -> tuple[Path, int]:
    """Export the checkpoint, and return the folder that was written and the checkpoint's step."""
    from app.launch.exporting import export_checkpoint  # imports torch, which a mistake in the config need not wait for

    return export_checkpoint(config)


def main(config: Config) -> None:
    run(config)


if __name__ == "__main__":
    command.run(main, "exporting", __doc__, complete)
