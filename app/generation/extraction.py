"""`evaluation.pattern` extracts the part of an answer that `exact_match` compares.

A group may select that part, as in `#### (\\S+)`. It may also only give the pattern its structure, as in
`\\d+(\\.\\d+)?`, and comparing it alone would make 7.5 equal 1.5.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

# The standard library has no public way to see a pattern's structure.
from re import _parser  # type: ignore[attr-defined]  # isort: skip


class _Group(NamedTuple):
    number: int
    is_optional: bool
    repeats: bool


class Extractor:
    def __init__(self, pattern: str) -> None:
        self._pattern = re.compile(pattern)
        self._groups = list(_outermost_groups(_parser.parse(pattern)))
        self._matches_digits = "\\d" in pattern or "0-9" in pattern

    def __call__(self, text: str) -> tuple[str, ...] | None:
        """Return what the last non-empty match selects, or None if there is no such match."""
        if not (matches := [match for match in self._pattern.finditer(text) if match[0]]):
            return None
        match = matches[-1]
        groups = [group for group in self._groups if match[group.number] is not None]
        numbers = [group.number for group in groups] if self._select(match, groups) else [0]
        return tuple(match[number].strip() for number in numbers)

    def _select(self, match: re.Match[str], groups: list[_Group]) -> bool:
        """Tell whether the groups that took part in the match hold all of it that matters."""
        if all(group.is_optional for group in groups) or any(group.repeats for group in groups):
            return False
        # In `\d+(\.\d+)` the group is the end of a number, and in `(\$|€)\d+` it is only a choice of labels.
        ends_number = match.string[match.start() : match.start(groups[0].number)][-1:].isdigit()
        texts = [match[group.number] for group in groups]
        are_labels = all(text in self._pattern.pattern and not re.search(r"\d", text) for text in texts)
        return not (self._matches_digits and (ends_number or (are_labels and re.search(r"\d", match[0]))))


def _outermost_groups(parsed: Any, is_optional: bool = False, repeats: bool = False) -> Iterator[_Group]:
    for operator, operand in parsed:
        if operator is _parser.SUBPATTERN and operand[0] is not None:
            yield _Group(operand[0], is_optional, repeats)
        elif operator in (_parser.MAX_REPEAT, _parser.MIN_REPEAT, _parser.POSSESSIVE_REPEAT):
            least, most, inner = operand
            yield from _outermost_groups(inner, is_optional or least == 0, repeats or most > 1)
        elif operator is _parser.BRANCH:
            for branch in operand[1]:
                yield from _outermost_groups(branch, is_optional, repeats)
        elif operator in (_parser.SUBPATTERN, _parser.ASSERT):
            yield from _outermost_groups(operand[-1], is_optional, repeats)
        elif operator is _parser.ATOMIC_GROUP:
            yield from _outermost_groups(operand, is_optional, repeats)
