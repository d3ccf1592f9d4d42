"""This module keeps a whole model on each rank, and sums the ranks' fp32 gradients once in a step.

DistributedDataParallel sums gradients in their parameters' type, so it cannot keep fp32 sums for bf16 weights.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn

from app.batching.packing import in_order
from app.model.forward import ModelWithLoss
from app.model.precision import WorkingWeights
from app.parallel.mesh import Mesh

# Parameters in one all-reduce. A larger matrix goes alone, and is reduced where it lies.
_BUCKET_SIZE = 2**22


class Replicated:
    """A bucket's all-reduce starts as soon as the step's last backward pass has filled it."""

    gradient_divisor = 1
    can_recover = True

    def __init__(self, loss_model: ModelWithLoss, mesh: Mesh) -> None:
        self.gradient_copies = mesh.size
        self._mesh = mesh
        dtype = torch.bfloat16 if loss_model.bf16 else torch.float32
        self._weights = WorkingWeights(loss_model, dtype, self._on_gradient)
        # In about the order in which the backward pass reaches them. One rank has nothing to reduce.
        self._reduced = [p for p in loss_model.parameters() if p.requires_grad and mesh.size > 1][::-1]
        runs = in_order((parameter.numel() for parameter in self._reduced), _BUCKET_SIZE)
        self._buckets = [[self._reduced[at] for at in run] for run in runs]
        self._last_pass = False
        self._complete: set[nn.Parameter] = set()
        self._started: list[dist.Work] = []

    @contextmanager
    def computing(self) -> Iterator[None]:
        self._complete, self._started = set(), []
        with self._weights.in_place():
            yield

    def start_pass(self, last: bool) -> None:
        self._last_pass = last

    def recover(self) -> None:
        """There is nothing to undo, since a bucket that has started is not started again."""

    def copy_to_write(self, master: nn.Parameter) -> Tensor | None:
        return self._weights.copy_to_write(master)

    def finish_gradients(self) -> None:
        if not self._reduced:
            return
        unused = torch.tensor([parameter.grad is None for parameter in self._reduced], dtype=torch.uint8)
        while len(self._started) < len(self._buckets):
            self._start_next_bucket()
        # As on one rank, the optimizer must skip what no rank used, such as a vision tower or an idle expert.
        dist.all_reduce(unused, dist.ReduceOp.MIN, group=self._mesh.host_group)
        for work in self._started:
            work.wait()
        self._started = []
        for parameter, nowhere_used in zip(self._reduced, unused.tolist(), strict=True):
            if nowhere_used:
                parameter.grad = None

    def _on_gradient(self, parameter: nn.Parameter) -> None:
        if not self._last_pass:
            return
        self._complete.add(parameter)
        # Every rank must start the buckets in one order, whichever it completes first.
        while len(self._started) < len(self._buckets) and self._complete.issuperset(self._buckets[len(self._started)]):
            self._start_next_bucket()

    def _start_next_bucket(self) -> None:
        """The gradients move into one flat tensor, so that each is held only once."""
        bucket = self._buckets[len(self._started)]
        parts = [(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in bucket]
        flat = parts[0] if len(parts) == 1 else torch.cat(parts)
        for parameter, part in zip(bucket, flat.split([p.numel() for p in bucket]), strict=True):
            parameter.grad = part.view_as(parameter)
        self._started.append(dist.all_reduce(flat, group=self._mesh.loss_group, async_op=True))
