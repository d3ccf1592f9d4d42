"""python -m app.export export.run=FOLDER output_dir=FOLDER: write a checkpoint as a model. Also: spanloom export."""

from dataclasses import fields
from pathlib import Path

from app.cli import command
from app.cli.composition import preset, refuse_unused
from app.config import Config
from app.messages import UserError

_USED = ("version", "output_dir", "export", "lora.merge", "model.name_or_path", "dataset.chat_template")


def run(config: Config) -> tuple[Path, int]:
    """Returns the folder that was written, and the checkpoint's step."""
    if config.export.run is None:
        raise UserError("Name the run whose checkpoint to export. Add export.run=FOLDER.")
    everything = [field.name for field in fields(Config)]
    refuse_unused(config, "app.export, which takes the run's own settings", everything, _USED)
    from app.launch.exporting import export_checkpoint  # imports torch, which a mistake in the config need not wait for

    base = config.model.name_or_path
    return export_checkpoint(config, None if base == preset().model.name_or_path else base)


def main(config: Config) -> None:
    run(config)


if __name__ == "__main__":
    command.run(main, "exporting", __doc__)
