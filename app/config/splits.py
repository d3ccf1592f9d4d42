"""This module parses split expressions such as `train[:10%]`, and shuffles the records before it slices them."""

import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from app.messages import UserError

_BOUND = r"\s*(-?\d+(?:_\d+)*%?|-?\d*\.\d+%)?\s*"
_SLICE = re.compile(rf"\s*([\w.]+)(?:\[{_BOUND}:{_BOUND}\])?\s*")

Bounds = tuple[str | None, str | None]


@dataclass(frozen=True)
class Split:
    name: str
    slices: tuple[Bounds, ...] = ((None, None),)

    @classmethod
    def parse(cls, text: str) -> "Split":
        terms = text.split("+")
        matches = list(filter(None, map(_SLICE.fullmatch, terms)))
        if len(matches) < len(terms) or len({match[1] for match in matches}) > 1:
            raise UserError(
                f"'{text}' is not a split. dataset.split and dataset.eval_split take forms such as train, "
                "train[128:], train[:10%] and train[-100:], or a sum of one split's slices, such as "
                "train[:10]+train[20:]."
            )
        bounds = [bound for match in matches for bound in match.groups()[1:] if bound]
        if any(bound.endswith("%") and abs(float(bound[:-1])) > 100 for bound in bounds):
            raise UserError(f"The split '{text}' has a percentage past 100.")
        return cls(matches[0][1], tuple((match[2], match[3]) for match in matches))

    def complement(self) -> str | None:
        """Return the expression for the records that one slice leaves. A sum or a whole split has none."""
        if len(self.slices) > 1:
            return None
        [(start, stop)] = self.slices
        before = [] if start in (None, "0", "0%") else [f"{self.name}[:{start}]"]
        after = [] if stop in (None, "100%") else [f"{self.name}[{stop}:]"]
        return "+".join(before + after) or None

    def first_rows(self) -> int | None:
        """Return how many of a stream's first rows are held out, or None for all of them."""
        start, stop = self.slices[0]
        return self._streamed(stop, start)

    def skipped_rows(self) -> int:
        return self._streamed(*self.slices[0]) or 0

    def _streamed(self, bound: str | None, other: str | None) -> int | None:
        if len(self.slices) > 1 or other not in (None, "0") or not (bound or "0").replace("_", "").isdigit():
            raise UserError(
                f"A stream's length is not known. It trains on {self.name} or {self.name}[N:], and holds out "
                f"{self.name}[:N] or another split or file. Change dataset.split or dataset.eval_split."
            )
        return None if bound is None else int(bound)

    def select(self, count: int, shuffle_seed: int | None) -> NDArray[np.int64]:
        """Return the split's indices among `count` records, in the order of `datasets.Dataset.shuffle(seed=…)`."""
        order = np.arange(count) if shuffle_seed is None else np.random.default_rng(shuffle_seed).permutation(count)
        chosen = np.zeros(count, bool)
        for start, stop in self.slices:
            chosen[_index(start, count) : _index(stop, count)] = True
        return order[chosen]


def _index(bound: str | None, count: int) -> int | None:
    if bound is None:
        return None
    if not bound.endswith("%"):
        return int(bound.replace("_", ""))
    index = round(float(bound[:-1]) * count / 100)  # as `datasets` rounds
    return count + index if bound.startswith("-") else index
