"""A batch is a collated micro-batch, before it is sharded for context parallelism."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from app.batching.prefix_tree import Ints
from app.config import CollatorConfig, Layout, Side
from app.data.sample import IGNORE, Sample


@dataclass(frozen=True)
class Batch:
    """Arrays are [rows, width]; `thd` and `packed` have one row. Token indices count through the flattened rows.

    The model is given neither `cu_seqlens`, `labels` nor `max_seqlen`: its targets and attention plan derive from
    `paths`. They are the usual view of a batch, for inspecting one and for comparing with other trainers.
    """

    layout: Layout
    input_ids: Ints
    position_ids: Ints
    padding_mask: NDArray[np.bool_]
    """The mask is True on padding."""
    cu_seqlens: Ints
    """The running sum starts at 0, and counts the tokens that each sample adds to the batch."""
    cu_seqlens_padded: Ints
    """These offsets bound each sample's slot, padding included. Padding at the end of a flat row is one more slot."""
    samples: Sequence[Sample]
    paths: Sequence[Ints]
    """A sample's path lists the index of each of its tokens. A shared prefix lies in an earlier sample's slot."""
    sample_ids: tuple[int, ...] = ()
    """A sample's id is its index in its corpus."""

    @property
    def labels(self) -> Ints:
        """Return unshifted labels, as a stock model takes them. They cannot say how often a shared token is trained."""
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


def lay_out(samples: Sequence[Sample], added: Ints, slots: Sequence[int], config: CollatorConfig, pad_id: int) -> Batch:
    """Put the last `added` tokens of each sample in its slot. Its other tokens are those of the sample before it."""
    bounds = np.cumsum([0, *slots])
    if config.padding_side is Side.right:
        starts = bounds[: len(samples)]
    else:
        starts = bounds[1 : len(samples) + 1] - added
    input_ids = np.full(bounds[-1], pad_id, dtype=np.int64)
    position_ids = np.zeros(bounds[-1], dtype=np.int64)
    padding_mask = np.ones(bounds[-1], dtype=np.bool_)
    paths: list[Ints] = []
    for sample, start, count in zip(samples, starts.tolist(), added.tolist(), strict=True):
        own, shared = np.arange(start, start + count), len(sample) - count
        input_ids[own] = sample.input_ids[shared:]
        position_ids[own] = np.arange(shared, len(sample))
        padding_mask[own] = False
        paths.append(np.concatenate([paths[-1][:shared], own]) if shared else own)
    rows = len(slots) if config.layout is Layout.bshd else 1
    return Batch(
        layout=config.layout,
        input_ids=input_ids.reshape(rows, -1),
        position_ids=position_ids.reshape(rows, -1),
        padding_mask=padding_mask.reshape(rows, -1),
        cu_seqlens=np.cumsum([0, *added]),
        cu_seqlens_padded=bounds,
        samples=samples,
        paths=paths,
    )
