"""This module finds the settings in which runs differ, and words them without their secrets."""

import json
from collections.abc import Sequence
from typing import Any

from app import migrations
from app.config import Config
from app.config.conversion import flat_values, is_under
from app.messages import public_setting

# These say where a run is, and what its start-up check found. They are not settings of the run.
_LEFT_OUT = ("output_dir", "routes.used", "routes.problems")


def differing_settings(configs: Sequence[Config]) -> dict[str, list[str]]:
    """Return each run's value of every setting that is not the same in all of them."""
    every = [flat_values(config) for config in configs]
    shared = set.intersection(*(set(config.objective.options) for config in configs))
    for values, config in zip(every, configs, strict=True):
        for name in config.objective.options.keys() - migrations.objective_options(config.objective.options, shared):
            if config.objective.name == "sft":  # a release saved the settings of every objective with each run
                del values[f"objective.{name}"]
    keys = dict.fromkeys(key for values in every for key in values if not is_under(key, _LEFT_OUT))
    return {
        key: [_shown(key, values[key]) if key in values else "" for values in every]
        for key in keys
        if any(values.get(key) != every[0].get(key) for values in every)
    }


def _shown(key: str, value: Any) -> str:
    value = public_setting(value, key)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
