"""python -m app.sync RUN [logger.KEY=VALUE ...]: send a run's metrics to MLflow or TensorBoard. Also: spanloom sync.

The run's own logger settings apply unless they are given. MLflow gets only the lines that it lacks.
"""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from app.checkpoint.outputs import Outputs
from app.config import Logger, LoggerConfig
from app.config.conversion import typed
from app.messages import UserError, command_output, printable, say, without_secrets


def run(folder: str, overrides: Sequence[str]) -> None:
    outputs = Outputs(Path(folder).expanduser().absolute())
    if not outputs.config.exists():
        raise UserError(f"{without_secrets(folder)} is not a run's folder: it has no {outputs.config.name}.")
    logger = _overridden(outputs.saved_config().logger, overrides)
    if logger.name is Logger.wandb:
        raise UserError(f"W&B sends its own files. Run `wandb sync` on the folders in {outputs.folder / 'wandb'}.")
    if logger.name is Logger.local:
        raise UserError(f"{outputs.folder} was run without a tracker. Add logger.name=mlflow or tensorboard.")

    from app.checkpoint.folder import latest_manifest  # these import torch
    from app.launch.tracker_clients import TrackedRun
    from app.launch.trackers import send_run

    if (manifest := latest_manifest(outputs)) is None:
        raise UserError(f"{outputs.folder} has no manifest, so it holds no training run that has taken a step.")
    with outputs.claimed():  # a job that is still running sends its own lines
        send_run(TrackedRun(logger, outputs.folder, manifest.run.id, logger.group), outputs)
    say(f"{logger.name} has all of {outputs.metrics}")


def _overridden(logger: LoggerConfig, overrides: Sequence[str]) -> LoggerConfig:
    values = asdict(logger)
    for override in overrides:
        key, equals, value = override.partition("=")
        key = "logger.name" if key == "logger" else key
        if not equals or not key.startswith("logger."):
            raise UserError(f"{without_secrets(override)} does not apply to app.sync, which takes logger.KEY=VALUE.")
        values[key.removeprefix("logger.")] = None if value == "null" else value
    return typed(LoggerConfig, values, "logger")


def main() -> None:
    with command_output():
        if {"-h", "--help"} & set(sys.argv):
            print(__doc__)
        elif not sys.argv[1:]:
            sys.exit(__doc__)
        else:
            try:
                run(sys.argv[1], sys.argv[2:])
            except UserError as error:
                sys.exit(f"Error: {printable(str(error))}")


if __name__ == "__main__":
    main()
