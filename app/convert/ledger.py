"""A ledger holds a peer's settings, the recipe that is made of them, and what became of each key."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, TypeVar

from app.config.peers import NAMES, Peer
from app.convert.reading import text

T = TypeVar("T")

MISSING = "???"
"""A recipe with this value does not run until the user has filled it in."""


class Status(Enum):
    """Each value heads a part of the recipe's comments. Where a key gets two, the earlier one here counts."""

    changes_result = "Not supported, and the result would differ"
    harmless = "Not supported, with no effect on the trained model"
    translated = "Translated"
    not_needed = "Not needed"


@dataclass
class Ledger:
    peer: Peer
    given: dict[str, Any]
    gpus: int = 1
    settings: dict[str, Any] = field(default_factory=dict)
    """The keys are Spanloom's, with dots. One without a dot is a group, or `output_dir`."""
    entries: dict[str, dict[Status, list[str]]] = field(default_factory=dict)
    """A translated key lists the settings that it went into, and any other lists its reasons."""
    defaults: list[str] = field(default_factory=list)
    """These settings follow from the peer's defaults, and from no key of the file."""
    differences: list[str] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)

    def has(self, name: str) -> bool:
        return self.given.get(name) not in (None, "", [], {})

    def get(self, name: str, kind: Callable[[Any], T], default: Any = None) -> Any:
        """Return a key's value as a type of app.convert.reading. A value of another type is refused."""
        if not self.has(name):
            return default
        try:
            return kind(self.given[name])
        except ValueError as error:
            self.refuse(f"Its value is {self.given[name]!r:.60}, and it must be {error}.", name)
            return default

    def choice(self, name: str, choices: Mapping[str, T], default: str) -> T:
        """Return what `choices` has for the key's value. Another value is refused, and the default stands in."""
        value = self.get(name, text, default)
        if value.lower() not in choices:
            self.refuse(f"Spanloom has nothing for {value!r:.60}. It converts: {', '.join(choices)}.", name)
        return choices.get(value.lower(), choices[default])

    def name(self, key: str) -> str:
        """Return the file's name for one of Spanloom's keys, or else the peer's first, or "" if it has none."""
        names = NAMES[key].of(self.peer)
        return next(filter(self.has, names), names[0] if names else "")

    def copy(self, key: str, kind: Callable[[Any], T], default: Any = None) -> Any:
        """Translate a setting that differs only in its name, and return its value. `default` is the peer's."""
        if (value := self.get(self.name(key), kind, default)) is not None:
            self.set(key, value, self.name(key))
        return value

    def set(self, key: str, value: Any, *names: str) -> None:
        """Put a setting in the recipe. `names` are the peer's keys that decide it, whether or not the file has them."""
        self.settings[key] = value
        given = [name for name in names if self.has(name)]
        self._enter(Status.translated, key, given)
        if names and not given and key not in self.defaults:
            self.defaults.append(key)

    def skip(self, reason: str, *names: str) -> None:
        self._enter(Status.not_needed, reason, [name for name in names if name in self.given])

    def ignore(self, reason: str, *names: str) -> None:
        self._enter(Status.harmless, reason, [name for name in names if name in self.given])

    def refuse(self, reason: str, name: str) -> None:
        self._enter(Status.changes_result, reason, [name])

    def only(self, name: str, kind: Callable[[Any], Any], usual: list[Any], reason: str) -> None:
        """Account for a key that is supported only at the values that describe what Spanloom does anyway."""
        if self.get(name, kind, usual[0]) in usual:
            self.skip("Spanloom does this anyway.", name)
        else:
            self.refuse(reason, name)

    def open(self, name: str) -> list[str]:
        """Replace a mapping or a list by its members, as `name.key` or `name.0`, and return their names."""
        value = self.given.get(name)
        if not self.has(name) or not isinstance(value, dict | list):
            return []
        items = value.items() if isinstance(value, dict) else enumerate(value)
        members = {f"{name}.{key}": item for key, item in items}
        del self.given[name]
        self.given |= members
        return list(members)

    def outcomes(self, status: Status) -> dict[str, list[str]]:
        """Return the keys that end with this status, each with its settings or reasons."""
        final = {name: next(filter(own.__contains__, Status)) for name, own in self.entries.items()}
        names = dict.fromkeys([*self.given, *final])
        return {name: self.entries[name][status] for name in names if final.get(name) is status}

    def _enter(self, status: Status, detail: str, names: list[str]) -> None:
        for name in names:
            details = self.entries.setdefault(name, {}).setdefault(status, [])
            details += [] if detail in details else [detail]
