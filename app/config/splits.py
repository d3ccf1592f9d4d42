"""Split expressions such as `train[:10%]`, and the shuffle that comes before the slice."""

import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from app.messages import UserError

_BOUND = r"\s*(-?\d[\d_]*%?|-?\d*\.\d+%)?\s*"
_SPLIT = re.compile(rf"\s*([\w.]+)(?:\[{_BOUND}:{_BOUND}\])?\s*")


@dataclass(frozen=True)
class Split:
    name: str
    start: str | None = None
    stop: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Split":
        match = _SPLIT.fullmatch(text)
        if match is None:
            raise UserError(
                f"'{text}' is not a split. dataset.split and dataset.eval_split take forms such as train, "
                "train[128:], train[:10%] and train[-100:]."
            )
        if any(bound and bound.endswith("%") and abs(float(bound[:-1])) > 100 for bound in match.groups()[1:]):
            raise UserError(f"The split '{text}' has a percentage past 100.")
        return cls(*match.groups())

    def first_rows(self) -> int | None:
        """How many of a stream's rows are held out, if not all."""
        return self._streamed(self.stop, self.start)

    def skipped_rows(self) -> int:
        return self._streamed(self.start, self.stop) or 0

    def _streamed(self, bound: str | None, other: str | None) -> int | None:
        if other not in (None, "0") or not (bound or "0").replace("_", "").isdigit():
            raise UserError(
                f"A stream's length is not known. It trains on {self.name} or {self.name}[N:], and holds out "
                f"{self.name}[:N] or another split or file. Change dataset.split or dataset.eval_split."
            )
        return None if bound is None else int(bound)

    def select(self, count: int, shuffle_seed: int | None) -> NDArray[np.int64]:
        """Indices among `count` records, in the order of `datasets.Dataset.shuffle(seed=…)`."""
        order = np.arange(count) if shuffle_seed is None else np.random.default_rng(shuffle_seed).permutation(count)
        return order[_index(self.start, count) : _index(self.stop, count)]


def _index(bound: str | None, count: int) -> int | None:
    if bound is None:
        return None
    if not bound.endswith("%"):
        return int(bound.replace("_", ""))
    index = round(float(bound[:-1]) * count / 100)  # as `datasets` rounds
    return count + index if bound.startswith("-") else index
