"""One rank's share of a batch: its tokens, its targets, its segment tree and its attention plan."""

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
from app.batching.segments import SegmentTree


@dataclass(frozen=True)
class Targets:
    """The token that each listed position predicts, and the sample (by index in the batch) that it is for."""

    positions: Tensor
    tokens: Tensor
    samples: Tensor
    weights: Tensor | None = None
    """None if all are 1."""


@dataclass(frozen=True)
class MicroBatch:
    input_ids: Tensor  # [rows, width], as are the next three
    position_ids: Tensor
    padding_mask: Tensor
    uses: Tensor
    """How many samples hold each token: 0 on padding, and more than 1 in a shared prefix."""
    targets: Targets
    tree: SegmentTree
    plan: AttentionPlan
    sample_ids: tuple[int, ...] = ()

    def to(self, device: torch.device) -> "MicroBatch":
        return moved(self, device)

    def stand_in(self) -> "MicroBatch":
        """Two tokens of padding that take part in the same collectives, with messages of the same sizes."""
        exchange = self.plan.exchange
        if exchange is not None:
            exchange = replace(exchange, send_index=torch.zeros_like(exchange.send_index))
        zeros, nothing = torch.zeros(1, 2, dtype=torch.int64), torch.zeros(0, dtype=torch.int64)
        return MicroBatch(
            input_ids=zeros,
            position_ids=zeros,
            padding_mask=zeros == 0,
            uses=zeros,
            targets=Targets(nothing, nothing, nothing),
            tree=self.tree.stand_in(2),
            plan=AttentionPlan.of([2], np.arange(2), [slice(0, 2)], [None], exchange),
            sample_ids=self.sample_ids,
        )


def moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor):
        # From pageable memory, a copy would make the host wait for the GPU.
        return (value.pin_memory() if device.type == "cuda" else value).to(device, non_blocking=True)
    if isinstance(value, tuple):
        return tuple(moved(item, device) for item in value)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{f.name: moved(getattr(value, f.name), device) for f in fields(value)})
    return value


def shard(batch: Batch, cp_rank: int, cp: int, costs: Costs) -> MicroBatch:
    cp_ranks = token_to_cp_rank(batch, cp, costs)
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
        targets=_targets(batch, cp_ranks == cp_rank),
        tree=tree,
        plan=plan_attention(tree),
        sample_ids=batch.sample_ids,
    )


def _targets(batch: Batch, is_held: NDArray[np.bool_]) -> Targets:
    """The one next-token shift, made on whole samples so that no chunk's edge loses a target."""
    found = [np.empty((3, 0), dtype=np.int64)]
    for number, (sample, path) in enumerate(zip(batch.samples, batch.paths, strict=True)):
        trained = np.flatnonzero(sample.supervised)
        found.append(np.stack([path[trained - 1], sample.input_ids[trained], np.full(len(trained), number)]))
    positions, tokens, samples = np.concatenate(found, axis=1)
    mine, local_index = is_held[positions], np.cumsum(is_held) - 1
    columns = [local_index[positions], tokens, samples]
    if any(sample.weights is not None for sample in batch.samples):
        columns.append(np.concatenate([sample.supervised_weights for sample in batch.samples]))
    return Targets(*(torch.from_numpy(values[mine]) for values in columns))
