"""This module counts the collectives of a forward and backward pass, so that a rank can rerun a failed pass.

A rank that runs out of memory in the middle of a pass leaves the others waiting in their next collective. It
releases them by running the pass again on a tiny dummy batch, skipping the collectives that it has joined already.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


class CollectiveLog:
    """The log counts the current pass's collectives, by kind."""

    def __init__(self) -> None:
        self._joined: Counter[Hashable] = Counter()
        self._to_skip: Counter[Hashable] = Counter()

    def start_pass(self) -> None:
        self._joined, self._to_skip = Counter(), Counter()

    def rewind(self) -> None:
        """Prepare to rerun the pass, skipping the collectives that it has joined so far."""
        self._to_skip = self._joined.copy()

    def has_joined(self, kind: Hashable) -> bool:
        return self._joined[kind] > 0

    def join(self, kind: Hashable, output: Tensor, collective: Callable[[], T]) -> T | None:
        """Run a collective that writes `output`. A skipped collective leaves zeros there."""
        if self._to_skip[kind]:
            self._to_skip[kind] -= 1
            output.zero_()
            return None
        result = collective()
        self._joined[kind] += 1
        return result


@dataclass(frozen=True)
class ContextGroup:
    """These ranks share each micro-batch under context parallelism."""

    size: int
    group: dist.ProcessGroup | None
    log: CollectiveLog

    def all_to_all(self, sent: Tensor, send_counts: Sequence[int], receive_counts: Sequence[int]) -> Tensor:
        """`all_to_all_single` takes unequal shares, and is the same call on gloo and NCCL in every supported torch."""
        received = sent.new_empty(sum(receive_counts), *sent.shape[1:])
        counts = list(receive_counts), list(send_counts)
        self.log.join("all_to_all", received, lambda: dist.all_to_all_single(received, sent, *counts, group=self.group))
        return received

    def all_reduce_sum(self, values: Tensor) -> None:
        if self.size > 1:
            self.log.join("all_reduce", values, lambda: dist.all_reduce(values, group=self.group))
