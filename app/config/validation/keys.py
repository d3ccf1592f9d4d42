"""These helpers check single keys of a config section."""

import math
from operator import attrgetter
from typing import Any

from app.messages import UserError


def check_least(section: object, least_values: dict[str, int], prefix: str) -> None:
    for key, least in least_values.items():
        value = attrgetter(key)(section)
        if value is not None and not least <= value < math.inf:
            raise UserError(f"{prefix}{key} is {value}. Set it to {least} or more.")


def check_options(section: Any, group: str) -> None:
    if section.options and section._target_ is None:
        raise UserError(f"{group}.options are the arguments of your own code. Set {group}._target_, or remove them.")


def first_changed(section: object, *keys: str) -> str | None:
    """Return the first of these keys that is not at its default."""
    return next((key for key in keys if attrgetter(key)(section) != attrgetter(key)(type(section)())), None)
