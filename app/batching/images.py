"""An image plan says which of a micro-batch's images a rank encodes, and which tokens their embeddings replace.

Each distinct image is encoded once, on one rank of the CP group. That rank sends every other the embeddings that its
tokens need.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np
import torch
from torch import Tensor

from app.batching.attention_plan import Exchange
from app.batching.batch import Batch
from app.batching.packing import balanced
from app.batching.prefix_tree import Ints
from app.data.images.image import ImageRef
from app.data.sample import Sample


class ImageAttention(Enum):
    """This says in which layers the tokens of one image attend to each other in both directions."""

    no_layers = auto()
    all_layers = auto()
    sliding_layers = auto()


@dataclass(frozen=True)
class ImageRules:
    """These rules say how a model's decoder treats the tokens of an image."""

    token_id: int
    attention: ImageAttention
    positions: Callable[[Sample], Ints] | None = None
    """For M-RoPE, this returns a sample's positions as [3, tokens]."""

    def with_spans(self, sample: Sample) -> Sample:
        """Make each run of placeholders a bidirectional span, unless one of the objective's spans holds it already."""
        edges = np.flatnonzero(np.diff(sample.input_ids == self.token_id, prepend=False, append=False))
        runs = [(start, end) for start, end in edges.reshape(-1, 2).tolist() if sample.images]
        own = [(start, end) for start, end in runs if not any(a < end and start < b for a, b in sample.spans)]
        return replace(sample, spans=tuple(sorted([*sample.spans, *own])))


@dataclass(frozen=True)
class ImagePlan:
    encoded: tuple[ImageRef, ...]
    """This rank encodes these images. Their embeddings, end to end, are its own rows."""
    exchange: Exchange
    """The exchange lists the own rows that go to each CP rank, this one included."""
    places: Tensor
    """These are the rank's placeholder tokens, as ascending indices into its flattened rows."""
    sources: Tensor
    """Each placeholder takes the row with this index, among the rows that the rank receives."""
    positions: Tensor | None = None
    """These are M-RoPE's positions, as [3, rows, width]."""
    pixels: tuple[Mapping[str, Tensor], ...] = ()
    """These are the processor's tensors for each of `encoded`, once they have been loaded."""

    def dummy(self) -> "ImagePlan":
        """Return a plan that encodes and places nothing, and sends messages of the same sizes."""
        nothing = torch.zeros(0, dtype=torch.int64)
        exchange = replace(self.exchange, send_index=torch.zeros_like(self.exchange.send_index))
        return ImagePlan((), exchange, nothing, nothing)


def plan_images(batch: Batch, cp_ranks: Ints, cp_rank: int, cp: int, rules: ImageRules) -> ImagePlan:
    """Build one CP rank's plan for a batch that has images."""
    distinct = list({image.ref.digest: image.ref for sample in batch.samples for image in sample.images}.values())
    distinct.sort(key=lambda ref: (ref.values, ref.tokens))  # images of one shape can share a call of the tower
    shares = [[distinct[at] for at in sorted(own)] for own in balanced([ref.values for ref in distinct], cp)]
    # The embeddings of all images are numbered as one list of rows, in the order of the ranks that encode them.
    in_order = [ref for share in shares for ref in share]
    starts = np.cumsum([0, *(ref.tokens for ref in in_order)])
    first_rows = {ref.digest: start for ref, start in zip(in_order, starts.tolist(), strict=False)}
    bounds = starts[np.cumsum([0, *map(len, shares)])]

    row_of_token = np.full(len(cp_ranks), -1)
    for sample, path in zip(batch.samples, batch.paths, strict=True):
        for image in sample.images:
            is_placeholder = sample.input_ids[image.start : image.end] == rules.token_id
            rows = first_rows[image.ref.digest] + np.arange(image.ref.tokens)
            row_of_token[path[image.start : image.end][is_placeholder]] = rows

    needed = [np.unique(row_of_token[(cp_ranks == rank) & (row_of_token >= 0)]) for rank in range(cp)]
    low, high = bounds[cp_rank : cp_rank + 2]
    sent = [rows[(low <= rows) & (rows < high)] - low for rows in needed]
    receive_counts = np.diff(np.searchsorted(needed[cp_rank], bounds))
    exchange = Exchange(torch.from_numpy(np.concatenate(sent)), tuple(map(len, sent)), tuple(receive_counts.tolist()))

    held = row_of_token[cp_ranks == cp_rank]
    places = np.flatnonzero(held >= 0)
    sources = np.searchsorted(needed[cp_rank], held[places])
    positions = None if rules.positions is None else _positions(batch, cp_ranks == cp_rank, rules.positions)
    return ImagePlan(tuple(shares[cp_rank]), exchange, torch.from_numpy(places), torch.from_numpy(sources), positions)


def _positions(batch: Batch, is_held: np.ndarray, of_sample: Callable[[Sample], Ints]) -> Tensor:
    """A sample without images has its ordinary position on all three axes."""
    positions = np.tile(batch.position_ids.ravel(), (3, 1))
    for sample, path in zip(batch.samples, batch.paths, strict=True):
        if sample.images:
            positions[:, path] = of_sample(sample)
    return torch.from_numpy(positions[:, is_held].reshape(3, len(batch.input_ids), -1))
