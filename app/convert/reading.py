"""Read a peer's YAML file with every value as text, so that the setting that takes a value decides its type."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from app.messages import UserError, warn

LARGEST_FILE = 2**17
_MOST_VALUES = 20_000
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Unquoted(str):
    """This text had no quotes in the file, so it may stand for a number or a boolean."""


def read_settings(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_FILE + 1)
        if len(content) > LARGEST_FILE:
            raise UserError(f"{path} has more than {LARGEST_FILE:,} bytes, so it is no trainer's config.")
        root = yaml.compose(content, yaml.SafeLoader)
        settings = root and _value(root, itertools.count())
    except OSError as error:
        raise UserError(f"Could not read {path}: {error.strerror}.") from None
    except yaml.reader.ReaderError as error:
        raise UserError(
            f"Could not read {path}: {error.reason} at position {error.position}. Save it as UTF-8."
        ) from None
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split()):.400}") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply, or has an alias inside its own anchor.") from None
    if not isinstance(settings, dict):
        raise UserError(f"{path} should be a mapping of settings, such as `learning_rate: 2e-5`.")
    return settings


def _value(node: yaml.Node, visits: Iterator[int]) -> Any:
    if next(visits) > _MOST_VALUES:
        raise UserError(f"With its aliases written out, the config has more than {_MOST_VALUES:,} values.")
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value if node.style else Unquoted(node.value)
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, visits) for item in node.value]
    merged: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for key, item in node.value:
        name = str(_value(key, visits))
        value = _value(item, visits)
        parents = value if isinstance(value, list) else [value]
        if key.tag.endswith(":merge") and all(isinstance(parent, dict) for parent in parents):
            merged |= {inner: setting for parent in reversed(parents) for inner, setting in parent.items()}
            continue
        if name in own and own[name] != value:
            warn(f"Line {key.start_mark.line + 1} sets {name!r:.60} again. The last value counts.")
        own[name] = value
    return merged | own


# Each function below reads a value as one type. The message of its ValueError completes "It must be".


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("text")
    return str(value)


def flag(value: Any) -> bool:
    if (truth := (_TRUTH | {"1": True, "0": False}).get(str(value).strip().lower())) is None:
        raise ValueError("true or false")
    return truth


def number(value: Any) -> int | float:
    """Return an int for a whole number, however it is written."""
    with suppress(ValueError, TypeError):
        if abs(found := float(value)) < 2**53:
            return int(found) if found.is_integer() else found
    raise ValueError("a number")


def whole(value: Any) -> int:
    with suppress(ValueError):
        if isinstance(found := number(value), int):
            return found
    raise ValueError("a whole number")


def count(value: Any) -> int:
    if (found := whole(value)) < 1:
        raise ValueError("1 or more")
    return found


def words(value: Any) -> list[str]:
    """Read a list, or text with commas between its items."""
    items = [item.strip() for item in value.split(",")] if isinstance(value, str) else value
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise ValueError("a list of names")
    return [str(item) for item in items if item]


def mapping(value: Any) -> dict[str, Any]:
    """Read free-form settings, whose types only their spelling gives."""
    if not isinstance(value, dict):
        raise ValueError("a mapping")
    return as_spelt(value)


def as_spelt(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: as_spelt(item) for key, item in value.items()}
    if isinstance(value, list):
        return [as_spelt(item) for item in value]
    if not isinstance(value, Unquoted):
        return value
    with suppress(ValueError):
        return float(number(value)) if "." in value else number(value)
    return _TRUTH.get(value.lower(), str(value))
