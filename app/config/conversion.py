"""This module converts between plain values and the schema's dataclasses, with a clear error for each mistake."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import asdict, fields, is_dataclass, replace
from enum import Enum
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, TypeVar, cast, get_args, get_origin

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from app.config.schema import Config, DatasetConfig, ObjectiveConfig
from app.config.suggestions import unknown_keys
from app.messages import UserError, first_line

T = TypeVar("T")

_EXPECTED = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_EXPECTED |= {list: "a list, as in [a,b]", dict: "a mapping of settings"}


def typed(schema: type[T], values: Any, key: str = "") -> T:
    """Build a dataclass of the schema from plain values. Error messages name `key`, their place in the config."""
    if not isinstance(values, dict):
        raise UserError(f"{key} is {values!r}. It must be {_EXPECTED[dict]}.")
    if unknown := dict(_unknown(schema, values, f"{key}." if key else "")):
        raise UserError(unknown_keys(unknown))
    types = {field.name: field.type for field in fields(cast(Any, schema))}
    own = {name: value for name, value in values.items() if name in types}
    others = {str(name): value for name, value in values.items() if name not in types}
    prefix = f"{key}." if key else ""
    converted = {name: _converted(schema, name, types[name], value, prefix + name) for name, value in own.items()}
    if others:  # as usual in Hydra, further keys beside a `_target_` are its arguments
        converted["options"] = converted.get("options", {}) | others
    built = schema(**converted)
    return cast(T, with_own_arguments(built)) if isinstance(built, DatasetConfig) else built


def _unknown(schema: Any, values: dict[str, Any], prefix: str) -> Iterator[tuple[str, list[str]]]:
    """Yield each key that does not exist, at any depth, with the keys beside it that do."""
    types = {field.name: field.type for field in fields(schema)}
    takes_any = schema is ObjectiveConfig or ("_target_" in types and values.get("_target_"))  # it checks its own keys
    for name, value in values.items():
        if name not in types and not takes_any:
            yield f"{prefix}{name}", [prefix + own for own in types]
        elif is_dataclass(types.get(name)) and isinstance(value, dict):
            yield from _unknown(types[name], value, f"{prefix}{name}.")


def with_own_arguments(config: DatasetConfig) -> DatasetConfig:
    """A format of the user's own makes the whole record, so `system` and `prompt_template` are its arguments."""
    given = {key: value for key in ("system", "prompt_template") if (value := getattr(config, key)) is not None}
    if config._target_ is None or not given:
        return config
    return replace(config, system=None, prompt_template=None, options=config.options | given)


def read_config(path: Path) -> Config:
    try:
        return typed(Config, OmegaConf.to_container(OmegaConf.load(path), resolve=True))
    except (OSError, ValueError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"Could not read {path}: {first_line(error)}") from None


def _converted(schema: type, name: str, annotation: Any, value: Any, key: str) -> Any:
    if is_dataclass(annotation):
        return typed(cast(type, annotation), value, key)
    if annotation is Any:
        return value
    choices = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
    if value is None and NoneType in choices:
        return None
    kind = get_origin(choices[0]) or choices[0]
    if key in ("lora.targets", "lora.modules_to_save") and isinstance(value, str):
        return [value]  # peft takes `all-linear` as a bare word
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


def nested_values(config: Config) -> dict[str, Any]:
    """Return the config as config.yaml has it, with a built-in objective's settings beside the objective's name."""
    values = asdict(config)
    if config.objective._target_ is None:
        values["objective"] |= {**config.objective.options, "options": {}}
    return values


def literal(value: Any) -> Any:
    """Return plain values that OmegaConf reads back as they are, `${…}` in text included."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [literal(item) for item in value]
    if isinstance(value, Enum):
        return value.name
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def flat_values(config: Config) -> dict[str, Any]:
    """Return the JSON value of each setting, under the dotted key that overrides it."""
    values = _flat(json.loads(json.dumps(asdict(config), default=str)))
    return {key.replace("objective.options.", "objective.", 1): value for key, value in values}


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
