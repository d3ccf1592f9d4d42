"""What the commands share: Hydra composes the config, and a user's mistake ends without a traceback."""

import difflib
import os
import sys
import time
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from app.config import Config
from app.messages import UserError, first_line, printable
from app.validation import validate

_PACKAGE = Path(__file__).parent
# A wheel holds conf/ and recipes/ inside the package; a checkout has them beside it.
_ROOT = _PACKAGE if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent
CONF, RECIPES = _ROOT / "conf", _ROOT / "recipes"


def register() -> None:
    """Give Hydra the schema and the recipes. Without a `recipe` group, `+recipe=x` would pass silently."""
    store = ConfigStore.instance()
    store.store(name="schema", node=Config)
    for path in sorted(RECIPES.glob("*.yaml")):
        store.store(group="recipe", name=path.stem, node=OmegaConf.load(path), package="_global_")


def to_config(composed: DictConfig) -> Config:
    try:
        # Merging again catches `+key=value`, with which Hydra adds keys that the schema lacks.
        OmegaConf.merge(OmegaConf.structured(Config), OmegaConf.to_container(composed))
        config = cast(Config, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Config), composed)))
    except OmegaConfBaseException as error:
        raise UserError(_describe(error)) from None
    validate(config)
    return config


def run(command: Callable[[Config], Any], config_name: str) -> None:
    """Run a command once, or once for each job of a sweep."""
    register()
    failures: list[UserError] = []

    def job(composed: DictConfig) -> Any:
        try:
            _separate_sweep_jobs(composed)
            return command(to_config(composed))
        except UserError as error:
            # Under another launcher each rank meets the same mistake. The first to say so ends the others.
            time.sleep(min(2 * int(os.environ.get("LOCAL_RANK", 0)), 10))
            print(f"Error: {printable(str(error))}", file=sys.stderr)
            failures.append(error)  # the other jobs of a sweep still run
            return None

    try:
        hydra.main(config_path=str(CONF), config_name=config_name, version_base="1.3")(job)()
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
    if failures:
        sys.exit(1)


def _separate_sweep_jobs(composed: DictConfig) -> None:
    """Where the jobs of a sweep would all get one `output_dir`, each gets a numbered folder inside it."""
    settings = HydraConfig.get()
    if settings.mode is not RunMode.MULTIRUN or OmegaConf.is_interpolation(composed, "output_dir"):
        return
    given = [argument for argument in sys.argv if argument.lstrip("+").startswith("output_dir=")]
    if not any(override.is_sweep_override() for override in OverridesParser.create().parse_overrides(given)):
        composed.output_dir = str(Path(composed.output_dir) / str(settings.job.num))


def _describe(error: OmegaConfBaseException) -> str:
    text = f"{error.full_key}: {first_line(error)}"
    if is_dataclass(error.object_type):
        known = [field.name for field in fields(error.object_type)]
        if error.key not in known and (close := difflib.get_close_matches(str(error.key), known, n=1)):
            text += f". Did you mean {close[0]}?"
    return text
