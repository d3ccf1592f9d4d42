"""This module orders samples so that those with a common prefix are side by side.

That order is a depth-first walk of their prefix tree, so the tree itself is never built: what a sample
shares with any earlier one is the least that is shared between neighbours on the way.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from app.data.sample import Sample

Ints = NDArray[np.int64]

# Sharing a shorter prefix saves less than gathering its keys costs.
MIN_SHARE = 8


def prefix_keys(sample: Sample) -> NDArray[np.integer]:
    """Return what prefixes are compared by: the token ids, with a negative number from its digest for each image.

    Different images of one size have the same ids, so the ids alone would share one image's result with another.
    """
    keys = sample.input_ids.astype(np.int64)
    for image in sample.images:
        keys[image.start : image.end] = -1 - int(image.ref.digest[:15], 16)
    return keys


def shared_lengths(samples: Sequence[Sample]) -> Ints:
    """Return how many leading tokens each sample shares with the sample before it."""
    shared = np.zeros(len(samples), dtype=np.int64)
    for at in range(1, len(samples)):
        shared[at] = _common(samples[at - 1], samples[at])
    return np.where(shared < MIN_SHARE, 0, shared)


def added_lengths(samples: Sequence[Sample], share_prefixes: bool) -> Ints:
    lengths = np.array([len(sample) for sample in samples], dtype=np.int64)
    return lengths - shared_lengths(samples) if share_prefixes else lengths


def image_sizes(samples: Sequence[Sample]) -> tuple[Ints, Ints]:
    """Return the number of pixel values in each sample's images, and the token at which the last one ends."""
    values = [sum(image.ref.values for image in sample.images) for sample in samples]
    ends = [max((image.end for image in sample.images), default=0) for sample in samples]
    return np.array(values, dtype=np.int64), np.array(ends, dtype=np.int64)


def _common(one: Sample, other: Sample) -> int:
    length = min(len(one), len(other))
    if (differs := prefix_keys(one)[:length] != prefix_keys(other)[:length]).any():
        length = int(differs.argmax())
    # A token in a span depends on all of it, so a span is shared whole or not at all.
    unfinished = [span for span in (*one.spans, *other.spans) if span[1] > length]
    unequal = set(one.spans) ^ set(other.spans)
    return min([length, *(start for start, _ in (*unfinished, *unequal))])


@dataclass(frozen=True)
class PrefixOrder:
    """Each array has an entry for each sample. `shared` is how many tokens it takes from the one before it."""

    ids: Ints
    lengths: Ints
    supervised: Ints
    shared: Ints
    image_values: Ints
    """The tower's work for a sample is in proportion to this number."""
    image_ends: Ints
    """A sample's last image ends at this token. A shared prefix that reaches it has encoded the images already."""

    @classmethod
    def of_samples(cls, ids: Sequence[int], samples: Sequence[Sample]) -> "PrefixOrder":
        order = sorted(range(len(ids)), key=lambda at: prefix_keys(samples[at]).tobytes())
        ordered = [samples[at] for at in order]
        lengths = np.array([len(sample) for sample in ordered], dtype=np.int64)
        supervised = np.array([np.count_nonzero(sample.supervised) for sample in ordered], dtype=np.int64)
        return cls(
            np.asarray(ids, dtype=np.int64)[order], lengths, supervised, shared_lengths(ordered), *image_sizes(ordered)
        )

    @classmethod
    def of_groups(cls, ids: Sequence[int], groups: Sequence[Sequence[Sample]]) -> "PrefixOrder":
        """Make one entry for each group, whose samples stay side by side and share their prompt."""
        common = [int(shared_lengths(group)[1:].min()) for group in groups]
        prompts = [
            Sample(one.input_ids[:n], one.supervised[:n], images=one.images)
            for (one, *_), n in zip(groups, common, strict=True)
        ]
        by_prompt = cls.of_samples(range(len(groups)), prompts)
        lengths = np.array([added_lengths(group, share_prefixes=True).sum() for group in groups])
        supervised = np.array([sum(np.count_nonzero(side.supervised) for side in group) for group in groups])
        order = by_prompt.ids
        return replace(by_prompt, ids=np.asarray(ids)[order], lengths=lengths[order], supervised=supervised[order])

    @classmethod
    def unshared(cls, ids: Ints, lengths: Ints, supervised: Ints, image_values: Ints | None = None) -> "PrefixOrder":
        zeros = np.zeros_like(lengths)
        return cls(ids, lengths, supervised, zeros, zeros if image_values is None else image_values, lengths)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def tokens(self) -> int:
        """Return the number of tokens that are computed, counting a shared prefix once."""
        return int((self.lengths - self.shared).sum())

    @property
    def encoded_values(self) -> Ints:
        """Return each sample's `image_values`, or 0 where its images lie in the prefix that it shares."""
        return np.where(self.shared < self.image_ends, self.image_values, 0)

    def pick(self, indices: Sequence[int] | Ints) -> "PrefixOrder":
        """Return a subset of the samples, still in order, with `shared` recomputed for their new neighbours."""
        chosen = np.sort(np.asarray(indices, dtype=np.int64))
        shared = np.zeros_like(chosen)
        if len(chosen) > 1:
            shared[1:] = np.minimum.reduceat(self.shared[: chosen[-1] + 1], chosen[:-1] + 1)
        images = self.image_values[chosen], self.image_ends[chosen]
        return PrefixOrder(self.ids[chosen], self.lengths[chosen], self.supervised[chosen], shared, *images)
