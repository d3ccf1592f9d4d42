"""This module runs a plan's kernels, whose segments may also see a shared prefix's keys or another CP rank's.

The keys are gathered for one block of segments at a time, and again in the backward pass, so no copy outlives its
kernel call. Tensors are [tokens, heads, dim].
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from app.batching.attention_plan import AttentionPlan, Call
from app.model.mixers.attention.kernels import Gradients, Kernel, WholeRow
from app.model.mixers.context import AllToAll


@dataclass(frozen=True)
class PlannedKernels:
    kernels: Sequence[Kernel]
    """The kernels' blocks cover each query exactly once."""
    plan: AttentionPlan
    all_to_all: AllToAll | None

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        """Return the output, and each kernel's log-sum-exp."""
        keys, values = self._with_received(key, value)
        results = (k.forward(query[k.block.queries], *self._seen_by(k, keys, values)) for k in self.kernels)
        outputs, lses = zip(*results, strict=True)
        return self._joined(outputs, len(query)), lses

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lses: Sequence[Tensor]
    ) -> Gradients:
        keys, values = self._with_received(key, value)
        # A shared key has a gradient from each sample. Summed in bf16, a thousand of them would be off by a third.
        sums = [tensor.new_zeros(tensor.shape, dtype=torch.float32) for tensor in (keys, values) if self._gathers]
        d_queries, d_own_keys, d_own_values, d_sinks = [], [], [], []
        for kernel, lse in zip(self.kernels, lses, strict=True):
            rows = kernel.block.queries
            found = kernel.backward(grad[rows], query[rows], *self._seen_by(kernel, keys, values), output[rows], lse)
            d_queries.append(found.query)
            if self._gathers:
                self._add_by_key(sums, kernel, (found.key, found.value))
            else:
                d_own_keys.append(found.key)
                d_own_values.append(found.value)
            if found.sinks is not None:
                d_sinks.append(found.sinks.float())
            del found  # before the next block's keys are gathered
        d_keys, d_values = sums or (self._joined(parts, len(key)) for parts in (d_own_keys, d_own_values))
        d_keys, d_values = self._with_returned(d_keys, d_values, key.dtype)
        d_sink = torch.stack(d_sinks).sum(dim=0) if d_sinks else None
        return Gradients(self._joined(d_queries, len(query)), d_keys, d_values, d_sink)

    @property
    def _gathers(self) -> bool:
        return not self.plan.self_contained and not isinstance(self.kernels[0].block, WholeRow)

    def _key_index(self, kernel: Kernel) -> Tensor:
        assert not isinstance(kernel.block, WholeRow)
        return self.plan.keys_of(kernel.block)

    def _add_by_key(self, totals: Sequence[Tensor], kernel: Kernel, parts: Sequence[Tensor]) -> None:
        """Add the gradients of a block's gathered keys and values to those of the tokens that they were copied from."""
        index, block = self._key_index(kernel), kernel.block
        if not isinstance(block, Call):
            for total, part in zip(totals, parts, strict=True):
                total.index_add_(0, index, part.float())
            return
        # A call has many copies of each token. `embedding_bag` sums them in fp32 as it reads them, with no atomics.
        rows, tokens = block.queries, len(totals[0])
        if isinstance(rows, slice) and block.causal and tokens == sum(self.plan.query_lengths):
            tokens = rows.stop  # with no key from another rank, none lies after the call's last query
        in_order, order = index.sort(stable=True)
        starts = torch.searchsorted(in_order, torch.arange(tokens, device=index.device))
        for total, part in zip(totals, parts, strict=True):
            total[:tokens].flatten(1).add_(F.embedding_bag(order, part.flatten(1), starts, mode="sum"))

    def _seen_by(self, kernel: Kernel, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if not self._gathers:
            return keys[kernel.block.queries], values[kernel.block.queries]
        index = self._key_index(kernel)
        return keys.index_select(0, index), values.index_select(0, index)

    def _joined(self, parts: Sequence[Tensor], tokens: int) -> Tensor:
        """Join the kernels' results into one tensor, in the order of the queries."""
        if len(parts) == 1:
            return parts[0].contiguous()
        whole = parts[0].new_empty(tokens, *parts[0].shape[1:])
        for part, kernel in zip(parts, self.kernels, strict=True):
            whole[kernel.block.queries] = part
        return whole

    def _with_received(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Return this rank's keys and values, followed by the ones that it needs from other CP ranks."""
        if (exchange := self.plan.exchange) is None:
            return key, value
        assert self.all_to_all is not None
        sent = torch.cat([tensor.index_select(0, exchange.send_index) for tensor in (key, value)], dim=-1)
        received = self.all_to_all(sent, exchange.send_counts, exchange.receive_counts)
        keys, values = received.split([key.shape[-1], value.shape[-1]], dim=-1)
        return torch.cat([key, keys]), torch.cat([value, values])

    def _with_returned(self, d_keys: Tensor, d_values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the gradients of this rank's keys and values, including what other CP ranks send back for them."""
        if (exchange := self.plan.exchange) is None:
            return d_keys, d_values
        assert self.all_to_all is not None
        own = len(d_keys) - sum(exchange.receive_counts)
        sent = torch.cat([d_keys[own:], d_values[own:]], dim=-1).to(dtype)
        returned = self.all_to_all(sent, exchange.receive_counts, exchange.send_counts).float()
        keys, values = returned.split([d_keys.shape[-1], d_values.shape[-1]], dim=-1)
        index = exchange.send_index
        return d_keys[:own].index_add_(0, index, keys), d_values[:own].index_add_(0, index, values)
