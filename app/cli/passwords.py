"""Hydra prints and saves the settings that it is given, so the password of `logger.uri` is kept from it."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode

from app.messages import without_secrets

_URI_OVERRIDE = re.compile(r"(\+{0,2}logger\.uri=)(['\"]?)(.*)\2")


def with_password_in_environment(arguments: Sequence[str]) -> list[str]:
    """Return the command line with the password hidden. The tracker finds the whole URI in MLflow's variable."""
    shown = list(arguments)
    for at, argument in enumerate(arguments):
        match = _URI_OVERRIDE.fullmatch(argument)
        if match and "${" not in (uri := match[3]) and without_secrets(uri) != uri:
            os.environ["MLFLOW_TRACKING_URI"] = uri
            shown[at] = f"{match[1]}{match[2]}{without_secrets(uri)}{match[2]}"
    return shown


def hide_saved_password(uri: str | None) -> None:
    """Hide a password that came from a recipe in the copies of the config that Hydra has saved."""
    if uri is None or without_secrets(uri) == uri:
        return
    hydra = HydraConfig.get()
    paths = [*Path(hydra.runtime.output_dir, hydra.output_subdir or ".hydra").glob("*.yaml")]
    if hydra.mode is RunMode.MULTIRUN:
        paths.append(Path(hydra.sweep.dir, "multirun.yaml"))
    for path in paths:
        with suppress(FileNotFoundError):
            path.write_text(path.read_text(encoding="utf-8").replace(uri, without_secrets(uri)), encoding="utf-8")
