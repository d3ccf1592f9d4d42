"""Write a ledger as a recipe: comments that account for every key, and then the settings."""

import math
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import yaml

from app.config import Config
from app.config.conversion import flat_values, literal, typed
from app.config.validation.run import validate, validate_training
from app.convert.ledger import MISSING, Ledger, Status
from app.messages import UserError, printable

# Each group's choice sets this key of its section.
_GROUPS = {"dataset": "kind", "objective": "name", "optimizer": "name", "logger": "name"}
_WIDTH = 120


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        """Quote all but simple words. In double quotes, the escapes of `printable` are YAML's too."""
        is_word = re.fullmatch(r"[A-Za-z_][\w./ -]*(: \w+)?", data, re.ASCII)
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=None if is_word else '"')


_Dumper.add_representer(str, _Dumper.represent_str)


def problem_of(ledger: Ledger) -> str | None:
    """Return why `spanloom train` would refuse the recipe's settings, if it would."""
    if MISSING in ledger.settings.values():  # a key has been refused already
        return None
    settings = {f"{key}.{_GROUPS[key]}" if key in _GROUPS else key: value for key, value in ledger.settings.items()}
    try:
        config = typed(Config, _nested(settings))
        validate(config)
        validate_training(config)
    except UserError as error:
        return str(error)
    return None


def recipe_text(ledger: Ledger, name: str) -> str:
    usual = flat_values(Config())
    # An objective's group may bring its own learning rate, so that one is always written.
    needless = [key for key in ledger.defaults if key != "optimizer.lr" and ledger.settings.get(key) == usual.get(key)]
    settings = {key: value for key, value in ledger.settings.items() if key not in needless}
    groups = {group: settings.pop(group) for group in _GROUPS if settings.get(group, MISSING) != MISSING}
    if settings.pop("objective", None):
        settings["objective.name"] = MISSING
    sections = {"defaults": [{f"override /{group}": choice} for group, choice in groups.items()]}
    nested = _nested(settings)
    sections |= {section: literal(nested[section]) for section in vars(Config()) if section in nested}
    blocks = [
        yaml.dump({key: value}, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=math.inf)
        for key, value in sections.items()
    ]
    comments = "".join(
        f"{line}\n" for line in _comments(ledger, name, [key for key in ledger.defaults if key in settings])
    )
    return printable("\n".join([comments, *blocks]))


def one_line(text: str) -> str:
    """Escape whatever could end a comment's line, or could not stand in a YAML file."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def lines_of(ledger: Ledger, status: Status) -> list[str]:
    """Return a line for each translated key, or one for each reason with all of its keys."""
    outcomes = ledger.outcomes(status)
    if status is Status.translated:
        return [f"{name} -> {', '.join(keys)}" for name, keys in outcomes.items()]
    by_reason: dict[str, list[str]] = {}
    for name, reasons in outcomes.items():
        by_reason.setdefault(reasons[0], []).append(f"{name:.200}")
    return [f"{', '.join(names)}: {reason}" for reason, names in by_reason.items()]


def _comments(ledger: Ledger, name: str, defaults: list[str]) -> Iterator[str]:
    yield f"# Converted from {one_line(name)}, a config of {ledger.peer}. The batch is that of {ledger.gpus} GPU(s)."
    parts = {status.value: lines_of(ledger, status) for status in Status}
    parts[f"Set to {ledger.peer}'s defaults"] = [", ".join(defaults)] if defaults else []
    parts["Assumed"] = ledger.assumptions
    parts[f"What still differs from {ledger.peer}"] = ledger.differences
    for title, lines in parts.items():
        yield from ["#", f"# {title}:"] if lines else []
        for line in dict.fromkeys(map(one_line, lines)):
            indents = {"initial_indent": "#   ", "subsequent_indent": "#       "}
            yield textwrap.fill(line, _WIDTH, break_long_words=False, break_on_hyphens=False, **indents)  # type: ignore[arg-type]


def _nested(settings: dict[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in settings.items():
        *path, name = key.split(".")
        section = nested
        for part in path:
            section = section.setdefault(part, {})
        section[name] = value
    return nested
