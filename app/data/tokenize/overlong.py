"""`dataset.overlong`: what is kept of a sample that is longer than `dataset.max_length`."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from app.config import Overlong
from app.data.issues import DataIssue, Issues
from app.data.sample import Draft, Sample

Ints = NDArray[np.int64]


class TooLong(Exception):
    """Under `overlong=error`. Not a bad record, so `skip_bad_records` does not hide it."""


@dataclass(frozen=True)
class LengthLimit:
    limit: int
    rule: Overlong
    control_ids: Collection[int]

    @property
    def truncates(self) -> bool:
        return self.rule in (Overlong.truncate, Overlong.truncate_left)

    def refuse_if_asked(self, length: int) -> None:
        if self.rule is Overlong.error and length > self.limit:
            raise TooLong(
                f"a sample has {length:,} tokens, over dataset.max_length={self.limit}. "
                "Raise that, or add dataset.overlong=drop or truncate"
            )

    def truncate(self, tokens: NDArray[Any], starts: Ints) -> tuple[Ints, Ints]:
        """How many of its first tokens, and of its last, each long sample keeps. They begin at `starts` in `tokens`.

        `truncate_left` keeps the special tokens that a sample opens with. At a limit of 3, `<s> a b c d` keeps
        (1, 2), which is `<s> c d`. Under `truncate` it keeps (3, 0).
        """
        if self.rule is Overlong.truncate:
            return np.full_like(starts, self.limit), np.zeros_like(starts)
        first, still_special = np.zeros_like(starts), np.arange(len(starts))
        for position in range(self.limit - 1):
            still_special = still_special[np.isin(tokens[starts[still_special] + position], list(self.control_ids))]
            if not len(still_special):
                break
            first[still_special] += 1
        return first, self.limit - first

    def fit(self, draft: Draft, issues: Issues) -> Sample:
        """A truncated answer is never given a stop token: the model would learn to stop in mid-sentence."""
        sample = draft.sample
        if len(sample) <= self.limit:
            return sample
        self.refuse_if_asked(len(sample))
        if self.truncates:
            issues[DataIssue.TRUNCATED] += 1
            [first], [last] = self.truncate(sample.input_ids, np.zeros(1, dtype=np.int64))
        else:  # the whole answers that fit, since a conversation is not split
            issues[DataIssue.TURN_TOO_LONG] += sum(end > self.limit for end in draft.answer_ends)
            first, last = max((end for end in draft.answer_ends if end <= self.limit), default=0), 0
        kept = np.concatenate([np.arange(first), np.arange(len(sample) - last, len(sample))])
        supervised = sample.supervised[kept]
        supervised[:1] = False
        return Sample(
            sample.input_ids[kept], supervised, weights=None if sample.weights is None else sample.weights[kept]
        )
