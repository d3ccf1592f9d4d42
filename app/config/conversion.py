"""From the plain values that Hydra composes to the schema's dataclasses, with a clear error for each mistake."""

from dataclasses import fields, is_dataclass
from enum import Enum
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, TypeVar, cast, get_args, get_origin

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from app.config.schema import Config
from app.config.suggestions import unknown_key
from app.messages import UserError, first_line

T = TypeVar("T")

_EXPECTED = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_EXPECTED |= {list: "a list, as in [a,b]", dict: "a mapping of settings"}


def typed(schema: type[T], values: Any, key: str = "") -> T:
    """An instance of a dataclass of the schema. `key` is where the values stand in the config, for messages."""
    if not isinstance(values, dict):
        raise UserError(f"{key} is {values!r}. It must be {_EXPECTED[dict]}.")
    types = {field.name: field.type for field in fields(cast(Any, schema))}
    own = {name: value for name, value in values.items() if name in types}
    others = {str(name): value for name, value in values.items() if name not in types}
    prefix = f"{key}." if key else ""
    if others and not own.get("_target_"):
        raise UserError(unknown_key(prefix + next(iter(others)), [prefix + name for name in types]))
    converted = {name: _converted(schema, name, types[name], value, prefix + name) for name, value in own.items()}
    if others:  # as usual in Hydra, further keys beside a `_target_` are its arguments
        converted["options"] = converted.get("options", {}) | others
    return schema(**converted)


def read_config(path: Path) -> Config:
    """A job's config.yaml."""
    try:
        return typed(Config, OmegaConf.to_container(OmegaConf.load(path), resolve=True))
    except (OSError, ValueError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"Could not read {path}: {first_line(error)}") from None


def _converted(schema: type, name: str, annotation: Any, value: Any, key: str) -> Any:
    if is_dataclass(annotation):
        return typed(cast(type, annotation), value, key)
    choices = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
    if value is None and NoneType in choices:
        return None
    kind = get_origin(choices[0]) or choices[0]
    if kind in (dict, bool, int, float) and type(value) is kind:
        return value
    if issubclass(kind, Enum):
        # OmegaConf also reads a member with its class's name in front.
        if (member := str(value).removeprefix(f"{kind.__name__}.")) in kind.__members__:
            return kind[member]
        raise UserError(f"{key} is {value!r}. It must be one of: {', '.join(kind.__members__)}.")
    if (kind, type(value)) == (str, str) or (kind is list and _is_list_of_text(value, choices[0])):
        return value  # as it is: it has been resolved already, and OmegaConf would read `${` in it again
    try:
        section = OmegaConf.structured(schema)
        section[name] = value
        return OmegaConf.to_object(section[name]) if kind is list else section[name]
    except OmegaConfBaseException as error:
        detail = f" ({first_line(error)})" if kind is list else ""
        raise UserError(
            f"{key} is {'null' if value is None else repr(value)}. It must be {_EXPECTED[kind]}{detail}."
        ) from None


def _is_list_of_text(value: Any, annotation: Any) -> bool:
    return get_args(annotation) == (str,) and isinstance(value, list) and all(isinstance(item, str) for item in value)
