"""Samples in an order that puts those with a common prefix side by side.

That order is a depth-first walk of their prefix tree, so the tree itself is never built: what a sample
shares with any earlier one is the least that is shared between neighbours on the way.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from app.data.sample import Sample

Ints = NDArray[np.int64]

# A shorter share saves less than gathering its keys costs.
MIN_SHARE = 8


def shared_lengths(samples: Sequence[Sample]) -> Ints:
    """How many leading tokens each sample takes from the one before it."""
    shared = np.zeros(len(samples), dtype=np.int64)
    for at in range(1, len(samples)):
        shared[at] = _common(samples[at - 1], samples[at])
    return np.where(shared < MIN_SHARE, 0, shared)


def added_lengths(samples: Sequence[Sample], share_prefixes: bool) -> Ints:
    """How many tokens each sample adds to a micro-batch."""
    lengths = np.array([len(sample) for sample in samples], dtype=np.int64)
    return lengths - shared_lengths(samples) if share_prefixes else lengths


def _common(one: Sample, other: Sample) -> int:
    length = min(len(one), len(other))
    if (differs := one.input_ids[:length] != other.input_ids[:length]).any():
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

    @classmethod
    def of_samples(cls, ids: Sequence[int], samples: Sequence[Sample]) -> "PrefixOrder":
        order = sorted(range(len(ids)), key=lambda at: samples[at].input_ids.tobytes())
        ordered = [samples[at] for at in order]
        lengths = np.array([len(sample) for sample in ordered], dtype=np.int64)
        supervised = np.array([np.count_nonzero(sample.supervised) for sample in ordered], dtype=np.int64)
        return cls(np.asarray(ids, dtype=np.int64)[order], lengths, supervised, shared_lengths(ordered))

    @classmethod
    def of_pairs(cls, ids: Sequence[int], pairs: Sequence[tuple[Sample, Sample]]) -> "PrefixOrder":
        """One entry for each pair, whose sides stay side by side and share their prompt."""
        common = [int(shared_lengths(pair)[1]) for pair in pairs]
        prompts = [Sample(one.input_ids[:n], one.supervised[:n]) for (one, _), n in zip(pairs, common, strict=True)]
        by_prompt = cls.of_samples(range(len(pairs)), prompts)
        lengths = np.array([len(one) + len(other) for one, other in pairs]) - common
        supervised = np.array([sum(np.count_nonzero(side.supervised) for side in pair) for pair in pairs])
        return cls(np.asarray(ids)[by_prompt.ids], lengths[by_prompt.ids], supervised[by_prompt.ids], by_prompt.shared)

    @classmethod
    def unshared(cls, ids: Ints, lengths: Ints, supervised: Ints) -> "PrefixOrder":
        return cls(ids, lengths, supervised, np.zeros_like(lengths))

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def tokens(self) -> int:
        """How many are computed."""
        return int((self.lengths - self.shared).sum())

    def pick(self, indices: Sequence[int] | Ints) -> "PrefixOrder":
        """Some of the samples, still in order."""
        chosen = np.sort(np.asarray(indices, dtype=np.int64))
        shared = np.zeros_like(chosen)
        if len(chosen) > 1:
            shared[1:] = np.minimum.reduceat(self.shared[: chosen[-1] + 1], chosen[:-1] + 1)
        return PrefixOrder(self.ids[chosen], self.lengths[chosen], self.supervised[chosen], shared)
