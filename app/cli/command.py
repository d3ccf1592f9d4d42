"""Every command runs through here: Hydra composes the config, and a user's mistake ends without a traceback."""

import math
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from app.cli.arguments import is_sweep
from app.cli.catalogue import CONF, help_text
from app.cli.composition import Completion, as_given, for_hydra, resuming, to_config
from app.cli.sweeping import swept_keys, varies
from app.config import Config
from app.messages import UserError, closed_pipe, command_output, printable


def run(command: Callable[[Config], Any], config_name: str, usage: str | None, complete: Completion = resuming) -> None:
    """Run a command once, or once for each job of a sweep."""
    with command_output():
        if {"-h", "--help"} & set(sys.argv):
            print(printable(help_text(usage or "")))
        else:
            _run_jobs(command, config_name, complete)


def _run_jobs(command: Callable[[Config], Any], config_name: str, complete: Completion) -> None:
    failures: list[UserError] = []

    def job(composed: DictConfig) -> Any:
        try:
            _separate_sweep_jobs(composed)
            settings = HydraConfig.get()
            # A job of a sweep has yet to find its folder, so it cannot know whether it resumes.
            is_unplaced = settings.mode is RunMode.MULTIRUN and complete is resuming
            return command(to_config(composed, list(settings.overrides.task), as_given if is_unplaced else complete))
        except BrokenPipeError:
            sys.exit(closed_pipe())  # Hydra would print a traceback
        except UserError as error:
            # Under another launcher each rank meets the same mistake. The first to say so ends the others.
            time.sleep(min(2 * int(os.environ.get("LOCAL_RANK", 0)), 10))
            print(f"Error: {printable(str(error))}", file=sys.stderr)
            failures.append(error)  # the other jobs of a sweep still run
            return math.nan  # which a sweeper takes for a failed trial

    try:
        sys.argv[1:] = for_hydra(sys.argv[1:])
        if config_name == "config":
            _require_room_for_hydra()
        hydra.main(config_path=str(CONF), config_name=config_name, version_base="1.3")(job)()
    except UserError as error:
        sys.exit(f"Error: {printable(str(error))}")
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
    if failures:
        sys.exit(1)


def _require_room_for_hydra() -> None:
    """Check that Hydra can make its job folder, which it does before the job starts, whatever `output_dir` is."""
    key, folder = ("hydra.sweep.dir", "multirun") if is_sweep(sys.argv) else ("hydra.run.dir", "outputs")
    if any(argument.startswith((key, "hydra/", "--c", "-c", "--info", "--hydra")) for argument in sys.argv):
        return
    try:
        Path(folder).mkdir(exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(
            f"Cannot write to {Path(folder).absolute()}: {error.strerror}. Run elsewhere, or add {key}=FOLDER."
        ) from None


def _separate_sweep_jobs(composed: DictConfig) -> None:
    """Where the jobs of a sweep would all get one `output_dir`, each gets a numbered folder inside it."""
    settings = HydraConfig.get()
    if settings.mode is RunMode.MULTIRUN and not varies(composed, "output_dir", swept_keys()):
        written = cast(dict[str, Any], OmegaConf.to_container(composed))["output_dir"]  # with any interpolations
        composed.output_dir = f"{written}/{settings.job.num}"
