"""This module suggests what a user probably meant by a key that does not exist."""

import difflib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from fnmatch import fnmatchcase
from typing import Any

from app.config.peers import NAMES, NOT_NEEDED
from app.config.schema import Config

_MOST_LISTED = 200


def schema_keys(section: Any = Config, prefix: str = "") -> Iterator[str]:
    """Yield the dotted name of every setting."""
    for field in fields(section):
        if is_dataclass(field.type):
            yield from schema_keys(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name


def unknown_key(key: str, neighbours: Sequence[str] = ()) -> str:
    """Return the message for a key that does not exist. `neighbours` are valid keys that the schema does not list."""
    return f"There is no key {key}. {suggestion(key, neighbours) or 'docs/configuration.md lists the keys.'}"


def unknown_keys(keys: Mapping[str, Sequence[str]]) -> str:
    """Return one message for all of these keys, each of which maps to its neighbours."""
    if len(keys) == 1:
        return unknown_key(*next(iter(keys.items())))
    hints = [f"{key:.100}{_hint(key, keys[key])}" for key in list(keys)[:_MOST_LISTED]]
    return "\n  ".join([f"These {len(keys):,} keys do not exist:", *hints]) + (
        "\ndocs/configuration.md lists the keys. For a TRL, Axolotl or LLaMA-Factory config, `spanloom convert FILE` "
        "prints the recipe."
    )


def _hint(key: str, neighbours: Sequence[str]) -> str:
    return f": {hint}" if (hint := suggestion(key, neighbours)) else ""


def reason_for(name: str, table: Mapping[str, str]) -> str | None:
    """Look a name up in a table that maps each reason to its names, in which a star stands for any text."""
    return next((reason for reason, names in table.items() if any(fnmatchcase(name, n) for n in names.split())), None)


def suggestion(key: str, neighbours: Sequence[str] = ()) -> str | None:
    """Suggest a fix: first by other trainers' names, then by the same name in another group, then by spelling."""
    name, keys = key.rpartition(".")[2], list(schema_keys())
    rows = {own: names for own, names in NAMES.items() if name in names.all and own != key}
    if advice := next((names.advice for names in rows.values() if names.advice), None):
        return advice
    found = list(rows) or [own for own in keys if own.rpartition(".")[2] == name]
    if not found and (reason := reason_for(name, NOT_NEEDED)):
        return reason
    if not found:
        # A shared group name would make any two keys look alike, so the last parts are compared alone.
        group = key.rpartition(".")[0]
        siblings = [own for own in (*neighbours, *keys) if own.rpartition(".")[0] == group]
        by_name = {own.rpartition(".")[2]: own for own in (*keys, *siblings)}
        found = [by_name[close] for close in difflib.get_close_matches(name, by_name, n=1, cutoff=0.75)]
    return f"Did you mean {' or '.join(found)}?" if found else None
