"""A row that remembers which of its fields a format has read, so that none is dropped without a word."""

from collections.abc import Iterator, Mapping
from typing import Any

from app.data.issues import Issues


class Tracked(dict[str, Any]):
    """A row, or an object inside one. `level` is what its keys are called in a message, such as "column"."""

    def __init__(self, fields: Mapping[str, Any], level: str = "column", issues: Issues | None = None) -> None:
        super().__init__(fields)
        self.level = level
        self.issues = Issues() if issues is None else issues
        """The whole row's. A format may add to them."""
        self.read: set[str] = set()
        self.passed_on: set[str] = set()
        """Keys that go to the chat template, which may or may not read them."""
        self._inner: list[Tracked] = []

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return super().get(key, default)

    def pop(self, key: str, *default: Any) -> Any:
        self.read.add(key)
        return super().pop(key, *default)

    def inner(self, fields: Mapping[str, Any], level: str) -> "Tracked":
        """An object inside this one, whose keys are accounted for too."""
        self._inner.append(Tracked(fields, level, self.issues))
        return self._inner[-1]

    def unread(self) -> Iterator[tuple["Tracked", str, Any]]:
        """Each field that holds something, with the object that has it. A copy of text that was read is left out."""
        if left := [(key, value) for key, value in self.items() if key not in self.read and _holds_something(value)]:
            texts = [value for key, value in self.items() if key in self.read and isinstance(value, str)]
            yield from ((self, key, value) for key, value in left if not (isinstance(value, str) and value in texts))
        for inner in self._inner:
            yield from inner.unread()


def _holds_something(value: Any) -> bool:
    return bool(value) if isinstance(value, str | list | dict) else value is not None
