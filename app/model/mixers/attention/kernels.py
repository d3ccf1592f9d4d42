"""Each attention kernel in this module runs one block of a plan. Tensors are [tokens, heads, dim]."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from app.batching.attention_plan import Call, Segment
from app.compat import attention as operators
from app.compat.attention import Offsets, cpu_flash_backward, cpu_flash_forward
from app.compat.operators import with_autograd
from app.model.mixers.attention.cpu_bf16 import blocked_backward, blocked_forward
from app.model.mixers.attention.segment import AttentionOptions, attend_segment, heads_first


class Gradients(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    sinks: Tensor | None = None


class WholeRow:
    """A kernel with this block takes all of a rank's queries and keys in their stored order, with no gather."""

    queries = slice(None)


Block = Call | Segment | WholeRow


class Kernel(Protocol):
    """A kernel's forward and backward passes are separate calls, so the caller decides what is kept between them."""

    @property
    def block(self) -> Block: ...

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the output and, if the backward pass needs it, the log-sum-exp of the scores."""

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> Gradients: ...


@dataclass(frozen=True)
class Flash:
    """FlashAttention takes many segments in one CUDA call, and aligns the causal diagonal to the bottom right."""

    block: Call
    options: AttentionOptions
    version: str | None = None
    """The version is "FA3" or "FA4", or None for torch's own FlashAttention 2."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        operators.use_flash(self.version)
        return operators.flash_forward(query, key, value, *self._arguments())

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> Gradients:
        operators.use_flash(self.version)
        return Gradients(*operators.flash_backward(grad, (query, key, value, output, lse), *self._arguments()))

    def _arguments(self) -> tuple[Offsets, float, tuple[int, int]]:
        call, window = self.block, self.options.window
        before, after = -1 if window is None else window - 1, 0 if call.causal else -1  # -1 is no limit
        return (call.cu_queries, call.cu_keys, call.max_queries, call.max_keys), self.options.scale, (before, after)


@dataclass(frozen=True)
class CpuFlash:
    """torch's fused CPU kernel attends over one segment in fp32, without a mask.

    The kernel's causal diagonal starts at the top left. So the earlier keys and the queries' own go in two calls,
    whose softmaxes are merged by their log-sum-exps.
    """

    block: Segment
    scale: float

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        (output, lse), *others = (
            cpu_flash_forward(heads_first(query), k, v, is_causal=causal, scale=self.scale)
            for k, v, causal in self._parts(len(query), key, value)
        )
        for own, own_lse in others:
            lse = torch.logaddexp(lse, own_lse)
            output = output.lerp_(own, (own_lse - lse).exp()[..., None])
        return output[0].transpose(0, 1), lse

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> Gradients:
        parts = list(self._parts(len(query), key, value))
        grad, query, output = map(heads_first, (grad, query, output))
        found = [
            cpu_flash_backward(grad, query, k, v, output, lse, 0.0, causal, scale=self.scale) for k, v, causal in parts
        ]
        d_queries, d_keys, d_values = ([part[at][0].transpose(0, 1) for part in found] for at in range(3))
        if len(found) == 1:
            return Gradients(d_queries[0], d_keys[0], d_values[0])
        return Gradients(d_queries[0] + d_queries[1], torch.cat(d_keys), torch.cat(d_values))

    def _parts(self, queries: int, key: Tensor, value: Tensor) -> Iterator[tuple[Tensor, Tensor, bool]]:
        """Yield each call's keys, values and causal flag. An empty part is left out, as it would crash the kernel."""
        seen_by_all = len(key) - queries if self.block.ahead is None else len(key)
        if seen_by_all:
            yield heads_first(key[:seen_by_all]), heads_first(value[:seen_by_all]), False
        if seen_by_all < len(key):
            yield heads_first(key[seen_by_all:]), heads_first(value[seen_by_all:]), True


@dataclass(frozen=True)
class CpuBlocked:
    """This kernel attends over one segment in bf16 on a CPU."""

    block: Segment
    scale: float

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, None]:
        return blocked_forward(query, key, value, self.scale, causal=self.block.ahead is None), None

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> Gradients:
        return Gradients(*blocked_backward(grad, query, key, value, self.scale, causal=self.block.ahead is None))


@dataclass(frozen=True)
class Recomputed:
    """This fallback takes any options on any device. Its backward pass recomputes attention under autograd."""

    block: Segment
    options: AttentionOptions
    seed: int
    """The seed gives both passes the same dropout mask."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, None]:
        with self._same_dropout(query.device):
            return attend_segment(query, key, value, self.block.ahead, self.options), None

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> Gradients:
        query, key, value = (tensor.detach().requires_grad_() for tensor in (query, key, value))
        sinks = None if self.options.sinks is None else self.options.sinks.detach().requires_grad_()
        inputs = [tensor for tensor in (query, key, value, sinks) if tensor is not None]
        with with_autograd(), self._same_dropout(grad.device):
            output = attend_segment(query, key, value, self.block.ahead, replace(self.options, sinks=sinks))
            return Gradients(*torch.autograd.grad(output, inputs, grad))

    @contextmanager
    def _same_dropout(self, device: torch.device) -> Iterator[None]:
        on_gpu, drops = device.type == "cuda", self.options.dropout > 0
        with torch.random.fork_rng([device] if on_gpu else [], enabled=drops):
            if drops:
                (torch.cuda.manual_seed if on_gpu else torch.default_generator.manual_seed)(self.seed)
            yield
