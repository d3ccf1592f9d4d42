"""`optimizer=muon` is Muon (Jordan et al., 2024) for the layers' matrices, and AdamW for all other parameters.

Muon orthogonalizes a matrix's momentum, which needs the whole matrix. The ranks divide that work: each takes one matrix
at a time, and gives the others their part of the result. All else is elementwise, so the momentum is sharded and saved
as the weight is. FSDP and EP split fused experts between experts, so no expert's matrix has to be gathered.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from app.compat.muon import orthogonalized
from app.model.weights.reading import local_part

MUON_GROUP = "muon"
"""A parameter group in which this key is true takes Muon's update."""
_MOMENTUM = 0.95
_UPDATE_RMS = 0.2  # about that of AdamW's updates (Liu et al., 2025), so that one learning rate suits both


def workspace_bytes(weight: Tensor, shards: int) -> float:
    """Return what updating a weight takes for a moment: its direction in bf16, and five copies of one matrix."""
    return 2 * weight.numel() / shards + 10 * weight.shape[-2:].numel()


class MuonWithAdamW(torch.optim.AdamW):
    """Every rank calls `step`. `replicas` are the ranks that hold the same unsharded weights."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
        fused: bool = False,
        replicas: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, foreach=False, fused=fused)
        self._replicas = replicas

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if group.get(MUON_GROUP):
                self._update_matrices(group)
        super().step()

    def _update_matrices(self, group: dict[str, Any]) -> None:
        by_ranks: dict[dist.ProcessGroup | None, list[Tensor]] = {}
        # Matrices of like size share a round, so that no rank waits long.
        for weight in sorted(group["params"], key=Tensor.numel):
            if weight.grad is not None:
                by_ranks.setdefault(self._ranks_of(weight), []).append(weight)
        for ranks, weights in by_ranks.items():
            size = 1 if ranks is None else ranks.size()
            for at in range(0, len(weights), size):
                self._update_round(weights[at : at + size], ranks, group["lr"], group["weight_decay"])

    def _ranks_of(self, weight: Tensor) -> dist.ProcessGroup | None:
        """Return the ranks that work on a weight together, or None if this rank's part needs no other."""
        if not isinstance(weight, DTensor):
            return self._replicas
        return weight.device_mesh.get_group(weight.device_mesh.ndim - 1) if weight.ndim == 2 else None

    def _update_round(self, weights: list[Tensor], ranks: dist.ProcessGroup | None, lr: float, decay: float) -> None:
        """Update up to one weight for each rank. The i-th rank orthogonalizes the i-th."""
        updates = [self._direction(weight) for weight in weights]
        if ranks is None:
            _orthogonalize(updates[0])
        elif isinstance(weights[0], DTensor):
            updates = _orthogonalized_shards(updates, [weight.shape for weight in weights], ranks)
        else:
            if ranks.rank() < len(updates):
                _orthogonalize(updates[ranks.rank()])
            for owner, update in enumerate(updates):
                dist.broadcast(update, group=ranks, group_src=owner)
        for weight, update in zip(weights, updates, strict=True):
            # The scale is the same for a matrix and its transpose, so the order in which a family stores it is moot.
            scale = _UPDATE_RMS * math.sqrt(max(weight.shape[-2:]))
            local_part(weight).mul_(1 - lr * decay).add_(update, alpha=-lr * scale)

    def _direction(self, weight: Tensor) -> Tensor:
        """Return this rank's part of Nesterov's direction in bf16, and clear the gradient so that AdamW skips it."""
        state = self.state[weight]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        assert weight.grad is not None
        gradient = local_part(weight.grad)
        weight.grad = None
        momentum = local_part(state["momentum_buffer"]).lerp_(gradient, 1 - _MOMENTUM)
        return gradient.lerp_(momentum, _MOMENTUM).to(torch.bfloat16, memory_format=torch.contiguous_format)


def _orthogonalize(direction: Tensor) -> None:
    """Orthogonalize a matrix in place, or each expert's matrix in turn."""
    for matrix in direction if direction.ndim == 3 else [direction]:
        matrix.copy_(orthogonalized(matrix))


def _orthogonalized_shards(parts: list[Tensor], shapes: Sequence[torch.Size], ranks: dist.ProcessGroup) -> list[Tensor]:
    """Send this rank's rows of the i-th matrix to the i-th rank, and return the rows that come back."""
    size = ranks.size()
    rows, columns = shapes[ranks.rank()] if ranks.rank() < len(shapes) else (0, 0)
    # FSDP splits rows as `torch.chunk` does, so the last ranks may have fewer, or none.
    chunk = math.ceil(rows / size)
    received = [columns * min(chunk, max(rows - rank * chunk, 0)) for rank in range(size)]
    sent = [part.numel() for part in parts] + [0] * (size - len(parts))

    flat = torch.cat([part.flatten() for part in parts])
    whole = flat.new_empty(rows * columns)
    dist.all_to_all_single(whole, flat, received, sent, group=ranks)
    if rows:
        _orthogonalize(whole.view(rows, columns))
    dist.all_to_all_single(flat, whole, sent, received, group=ranks)
    return [own.view_as(part) for own, part in zip(flat.split(sent), parts, strict=False)]
