"""This module finds what differs between the jobs of a Hydra sweep, and which way the sweeper optimizes."""

import re
import sys
from collections.abc import Collection
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

_REFERENCE = re.compile(r"\$\{\s*([\w.:]+)")
# These interpolations are not keys of the config, and may differ from job to job.
_PER_JOB = (
    *("hydra:job.num", "hydra:job.id", "hydra:job.override_dirname", "hydra:runtime.output_dir"),
    *("hydra:runtime.choices", "hydra:sweep.subdir", "hydra:overrides", "hydra.job", "now:", "."),
)


def swept_keys() -> set[str]:
    """Return the swept keys and groups, from the command line and from `hydra.sweeper.params`."""
    params = OmegaConf.select(HydraConfig.get(), "sweeper.params") or {}  # type: ignore[arg-type]
    given = [argument for argument in sys.argv[1:] if re.match(r"\+{0,2}[\w.@/]+=", argument)]
    overrides = OverridesParser.create().parse_overrides([*given, *(f"{key}={params[key]}" for key in params)])
    return {override.key_or_group for override in overrides if override.is_sweep_override()}


def sweeper_maximizes() -> bool:
    """Tell whether an Optuna, Nevergrad or Ax sweeper is set to maximize. Any other sweeper is taken to minimize."""
    settings: Any = HydraConfig.get()
    direction, maximize, minimize = (
        OmegaConf.select(settings, f"sweeper.{key}")
        for key in ("direction", "optim.maximize", "ax_config.experiment.minimize")
    )
    return "maximize" in str(direction) or maximize is True or minimize is False


def varies(composed: DictConfig, key: str, swept: Collection[str]) -> bool:
    """Tell whether the key is swept, or its interpolations lead to a value that may differ between jobs."""
    raw, pending, seen = OmegaConf.to_container(composed), [key], set[str]()
    while pending:
        key = pending.pop()
        if key in seen:
            continue
        if key.startswith(_PER_JOB) or any(f"{key}.".startswith(f"{group}.") for group in swept):
            return True
        if seen and ":" not in key and "recipe" in swept:
            return True
        seen.add(key)
        value: object = raw
        for name in key.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        pending += _REFERENCE.findall(str(value))
    return False
