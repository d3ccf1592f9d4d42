"""The three layouts of a micro-batch, before it is cut for context parallelism."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from app.batching.prefix_tree import Ints, shared_lengths
from app.config import CollatorConfig, Layout, Side
from app.data.sample import IGNORE, Sample


@dataclass(frozen=True)
class Batch:
    """Arrays of [rows, width]; `thd` and `packed` have one row. Places count through the flattened rows."""

    layout: Layout
    input_ids: Ints
    position_ids: Ints
    padding_mask: NDArray[np.bool_]
    """True on padding."""
    cu_seqlens: Ints
    """Running sum, from 0, of the tokens that each sample adds."""
    cu_seqlens_padded: Ints
    """The bounds of each sample's slot, padding included. Padding at the end of a flat row is one more slot."""
    samples: Sequence[Sample]
    paths: Sequence[Ints]
    """The place of each of a sample's tokens. A shared prefix lies in an earlier sample's slot."""
    sample_ids: tuple[int, ...] = ()
    """In their corpus."""

    @property
    def labels(self) -> Ints:
        """Unshifted, as a stock model takes them. They cannot say how often a shared token is trained."""
        labels = np.full(self.input_ids.size, IGNORE, dtype=np.int64)
        for sample, path in zip(self.samples, self.paths, strict=True):
            labels[path[sample.supervised]] = sample.input_ids[sample.supervised]
        return labels.reshape(self.input_ids.shape)

    @property
    def attention_mask(self) -> Ints:
        return (~self.padding_mask).astype(np.int64)

    @property
    def max_seqlen(self) -> int:
        return max(map(len, self.paths), default=0)


def round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple


def bshd_width(longest: int, collator: CollatorConfig, cp: int) -> int:
    """Context parallelism cuts each row into 2·cp equal chunks."""
    return round_up(collator.pad_to_length or longest, math.lcm(collator.pad_to_multiple, 2 * cp if cp > 1 else 1))


def collate(samples: Sequence[Sample], collator: CollatorConfig, cp: int, pad_id: int, folded: bool = False) -> Batch:
    """Lay samples out. No samples give a row of padding, for a rank that must only keep in step.

    If `folded`, a sample leaves out the prefix that it shares with the one before it.
    """
    shared = shared_lengths(samples) if folded else np.zeros(len(samples), dtype=np.int64)
    added = np.array([len(sample) for sample in samples], dtype=np.int64) - shared
    if collator.layout is Layout.bshd:
        rows = max(len(samples), 1)
        slots = [bshd_width(int(added.max(initial=2)), collator, cp)] * rows
    else:
        # Documents are not padded for CP, which takes any length. Each rank needs only a token or two.
        width = collator.budget if collator.layout is Layout.packed else max(added.sum(), 2 * cp)
        rows, slots = 1, [*added, width - added.sum()] if width > added.sum() else [*added]

    bounds = np.cumsum([0, *slots])
    starts = bounds[: len(samples)] if collator.padding_side is Side.right else bounds[1 : len(samples) + 1] - added
    input_ids = np.full(bounds[-1], pad_id, dtype=np.int64)
    position_ids = np.zeros(bounds[-1], dtype=np.int64)
    padding_mask = np.ones(bounds[-1], dtype=np.bool_)
    paths: list[Ints] = []
    for sample, start, skipped in zip(samples, starts.tolist(), shared.tolist(), strict=True):
        own = np.arange(start, start + len(sample) - skipped)
        input_ids[own] = sample.input_ids[skipped:]
        position_ids[own] = np.arange(skipped, len(sample))
        padding_mask[own] = False
        paths.append(np.concatenate([paths[-1][:skipped], own]) if skipped else own)
    return Batch(
        layout=collator.layout,
        input_ids=input_ids.reshape(rows, -1),
        position_ids=position_ids.reshape(rows, -1),
        padding_mask=padding_mask.reshape(rows, -1),
        cu_seqlens=np.cumsum([0, *added]),
        cu_seqlens_padded=bounds,
        samples=samples,
        paths=paths,
    )
