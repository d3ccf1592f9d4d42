"""A config as values by dotted key."""

import json
from collections.abc import Collection, Iterator
from dataclasses import asdict
from typing import Any

from app.config.schema import Config


def flat_values(config: Config) -> dict[str, Any]:
    """As JSON would hold them."""
    return dict(_flat(json.loads(json.dumps(asdict(config), default=str))))


def changed_values(config: Config, usual: Config) -> dict[str, Any]:
    before = flat_values(usual)
    return {key: value for key, value in flat_values(config).items() if value != before.get(key)}


def is_under(key: str, groups: Collection[str]) -> bool:
    return any(f"{key}.".startswith(f"{group}.") for group in groups)


def _flat(value: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, item in value.items():
        if isinstance(item, dict):
            yield from _flat(item, f"{prefix}{key}.")
        else:
            yield prefix + key, item
