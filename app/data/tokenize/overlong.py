"""Apply `dataset.overlong`, which says what is kept of a sample that is longer than `dataset.max_length`."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from app.config import Overlong
from app.data.images.image import PlacedImage
from app.data.issues import DataIssue, Issues
from app.data.record import NeedsSetting
from app.data.sample import Draft, Sample

Ints = NDArray[np.int64]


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
            raise NeedsSetting(
                f"a sample has {length:,} tokens, over dataset.max_length={self.limit}. "
                "Raise that, or add dataset.overlong=drop or truncate"
            )

    def truncate(self, tokens: NDArray[Any], starts: Ints) -> tuple[Ints, Ints]:
        """Return how many first and last tokens each long sample keeps. The samples begin at `starts` in `tokens`.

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
            if draft.expansions:
                first, last = self._between_images(draft, int(first))
        else:  # keep the whole answers that fit, since a conversation is not split
            issues[DataIssue.TURN_TOO_LONG] += sum(end > self.limit for end in draft.answer_ends)
            first, last = max((end for end in draft.answer_ends if end <= self.limit), default=0), 0
        kept = np.concatenate([np.arange(first), np.arange(len(sample) - last, len(sample))])
        supervised = sample.supervised[kept]
        supervised[:1] = False
        weights = None if sample.weights is None else sample.weights[kept]
        images = _kept_images(sample, int(first), int(last))
        if last:
            issues[DataIssue.LOST_IMAGE] += len(sample.images) - len(images)
        return Sample(sample.input_ids[kept], supervised, weights=weights, images=images)

    def _between_images(self, draft: Draft, first: int) -> tuple[int, int]:
        """Return how many first and last tokens are kept, so that each image is either whole or gone."""
        if self.rule is Overlong.truncate:
            for start, end in reversed(draft.expansions):  # neighbours may share a token of merged line breaks
                first = start if start < first < end else first
            return first, 0
        first = min(first, draft.expansions[0][0])
        cut = len(draft.sample) - (self.limit - first)
        for start, end in draft.expansions:
            cut = end if start < cut < end else cut
        return first, len(draft.sample) - cut


def _kept_images(sample: Sample, first: int, last: int) -> tuple[PlacedImage, ...]:
    """Return the images among a sample's `first` and `last` tokens, where they lie once the middle is removed."""
    removed = len(sample) - first - last
    ending = (image for image in sample.images if image.start >= len(sample) - last)
    moved = (replace(image, start=image.start - removed, end=image.end - removed) for image in ending)
    return (*(image for image in sample.images if image.end <= first), *moved)
