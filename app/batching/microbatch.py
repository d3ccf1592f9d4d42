"""A micro-batch is one rank's share of a batch: its tokens, targets, segment tree and attention plan."""

from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from app.batching.attention_plan import AttentionPlan, plan_attention
from app.batching.batch import Batch
from app.batching.context_parallel import token_to_cp_rank
from app.batching.costs import Costs
from app.batching.images import ImageAttention, ImagePlan, ImageRules, plan_images
from app.batching.segments import SegmentTree


@dataclass(frozen=True)
class Targets:
    """Each target has a position, the token that it predicts, and the index in the batch of its sample."""

    positions: Tensor
    tokens: Tensor
    samples: Tensor
    weights: Tensor | None = None
    """The weights are None if every target's weight is 1."""


@dataclass(frozen=True)
class MicroBatch:
    input_ids: Tensor  # [rows, width], as are the next three
    position_ids: Tensor
    padding_mask: Tensor
    uses: Tensor
    """Each entry counts the samples that hold a token: 0 on padding, and more than 1 in a shared prefix."""
    targets: Targets
    tree: SegmentTree
    plan: AttentionPlan
    sample_ids: tuple[int, ...] = ()
    images: ImagePlan | None = None
    full_attention_plan: AttentionPlan | None = None
    """If this is set, the layers without a sliding window follow it in place of `plan`."""

    def to(self, device: torch.device) -> "MicroBatch":
        return moved(self, device)

    def dummy(self) -> "MicroBatch":
        """Return a dummy batch of two padding tokens that joins the same collectives with the same message sizes."""
        zeros, nothing = torch.zeros(1, 2, dtype=torch.int64), torch.zeros(0, dtype=torch.int64)
        return MicroBatch(
            input_ids=zeros,
            position_ids=zeros,
            padding_mask=zeros == 0,
            uses=zeros,
            targets=Targets(nothing, nothing, nothing),
            tree=self.tree.dummy(2),
            plan=_dummy_plan(self.plan),
            sample_ids=self.sample_ids,
            images=self.images and self.images.dummy(),
            full_attention_plan=self.full_attention_plan and _dummy_plan(self.full_attention_plan),
        )


def _dummy_plan(plan: AttentionPlan) -> AttentionPlan:
    exchange = plan.exchange and replace(plan.exchange, send_index=torch.zeros_like(plan.exchange.send_index))
    return AttentionPlan.of([2], np.arange(2), [slice(0, 2)], [None], exchange)


def moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor):
        # From pageable memory, a copy would make the host wait for the GPU.
        return (value.pin_memory() if device.type == "cuda" else value).to(device, non_blocking=True)
    if isinstance(value, tuple):
        return tuple(moved(item, device) for item in value)
    if isinstance(value, dict):
        return {name: moved(item, device) for name, item in value.items()}
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{f.name: moved(getattr(value, f.name), device) for f in fields(value)})
    return value


def shard(
    batch: Batch, cp_rank: int, cp: int, costs: Costs, rules: ImageRules | None = None, shift: int = 1
) -> MicroBatch:
    """Return a CP rank's share of the batch. Each target lies `shift` tokens before its supervised token."""
    cp_ranks = token_to_cp_rank(batch, cp, costs)
    images, full_attention_plan = None, None
    if rules is not None and any(sample.images for sample in batch.samples):
        images = plan_images(batch, cp_ranks, cp_rank, cp, rules)
        if rules.attention is ImageAttention.sliding_layers:
            full_attention_plan = plan_attention(SegmentTree.of(batch, cp_ranks, cp_rank, cp))
        if rules.attention is not ImageAttention.no_layers:
            batch = replace(batch, samples=list(map(rules.with_spans, batch.samples)))
    held, rows = np.flatnonzero(cp_ranks == cp_rank), len(batch.input_ids)
    tree, uses = SegmentTree.of(batch, cp_ranks, cp_rank, cp), np.zeros(len(cp_ranks), dtype=np.int64)
    for path in batch.paths:
        uses[path] += 1

    def local(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.ravel()[held].reshape(rows, -1))

    return MicroBatch(
        input_ids=local(batch.input_ids),
        position_ids=local(batch.position_ids),
        padding_mask=local(batch.padding_mask),
        uses=local(uses),
        targets=_targets(batch, cp_ranks == cp_rank, shift),
        tree=tree,
        plan=plan_attention(tree),
        sample_ids=batch.sample_ids,
        images=images,
        full_attention_plan=full_attention_plan,
    )


def _targets(batch: Batch, is_held: NDArray[np.bool_], shift: int) -> Targets:
    """Shift for next-token prediction, here only. Whole samples are shifted, so no CP chunk's edge loses a target."""
    found = [np.empty((3, 0), dtype=np.int64)]
    for number, (sample, path) in enumerate(zip(batch.samples, batch.paths, strict=True)):
        trained = np.flatnonzero(sample.supervised)
        found.append(np.stack([path[trained - shift], sample.input_ids[trained], np.full(len(trained), number)]))
    positions, tokens, samples = np.concatenate(found, axis=1)
    mine, local_index = is_held[positions], np.cumsum(is_held) - 1
    columns = [local_index[positions], tokens, samples]
    if any(sample.weights is not None for sample in batch.samples):
        columns.append(np.concatenate([sample.supervised_weights for sample in batch.samples]))
    return Targets(*(torch.from_numpy(values[mine]) for values in columns))
