"""This module reads an answer as one of a set of labels."""

from collections.abc import Iterable

_WRAPPING = "\"'`*“”"


class LabelSet:
    def __init__(self, labels: Iterable[str]) -> None:
        self.labels = frozenset(labels)
        self._spellings: dict[str, list[str]] = {}
        for label in sorted(self.labels):
            self._spellings.setdefault(_folded(label), []).append(label)

    def find(self, answer: str) -> str | None:
        """Return the label that an answer is. Case, quotes and a full stop count only if they tell labels apart."""
        if answer in self.labels:
            return answer
        found = self._spellings.get(folded, []) if (folded := _folded(answer)) else []
        return found[0] if len(found) == 1 else None

    def near_duplicates(self) -> list[list[str]]:
        return [labels for folded, labels in self._spellings.items() if folded and len(labels) > 1]


def _folded(text: str) -> str:
    text = text.removesuffix(".")
    while len(text) > 2 and text[0] in _WRAPPING and text[-1] in _WRAPPING:
        text = text[1:-1]
    return " ".join(text.removesuffix(".").casefold().split())
