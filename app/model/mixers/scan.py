"""This module runs the scans of Gated DeltaNet, Kimi's delta attention and Mamba2 over a segment tree.

Each segment starts from the state in which its parent ended, so a shared prefix is scanned once. The segments of one
depth go together: in one call of a flash-linear-attention kernel, or else one by one through the model's own function.
"""

import importlib
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from app.batching.microbatch import moved
from app.batching.segments import SegmentTree
from app.model.kernels.switch import active
from app.model.mixers.context import MixerContext
from app.model.mixers.heads import HeadSplit, arrival_order, idle

# A longer chunk would mostly be padding on a tree's short segments.
_TORCH_CHUNK = 64


class _Level(NamedTuple):
    lengths: list[int]
    offsets: Tensor
    host_offsets: Tensor
    parents: Tensor


class _Walk(NamedTuple):
    by_depth: Tensor
    back: Tensor
    levels: list[_Level]


Kernel = Callable[[Sequence[Tensor], Tensor | None, _Level], tuple[Tensor, Tensor]]
"""A kernel maps a level's [1, tokens, heads, ...] inputs and initial states to its output and final states."""


def fused_kernel(name: str, values: Tensor) -> Callable[..., tuple[Tensor, Tensor]] | None:
    """Return flash-linear-attention's `chunk_NAME` if that route is active. Its kernels are not exact in fp32."""
    if active().scan != "fla" or values.dtype is torch.float32:
        return None
    return getattr(importlib.import_module(f"fla.ops.{name}"), f"chunk_{name}")


def delta_rule(
    name: str,
    context: MixerContext,
    stock: Callable[..., tuple[Tensor, Tensor]],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
) -> Tensor:
    """Replace the model's chunked delta rule on [rows, width, heads, ...]. `name` selects the fused kernel."""
    options = {"use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel, "output_final_state": True}

    def one(inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
        return stock(*inputs[:3], g=inputs[3], beta=inputs[4], initial_state=state, **options)

    def many(inputs: Sequence[Tensor], states: Tensor | None, level: _Level) -> tuple[Tensor, Tensor]:
        assert fused is not None
        return fused(*inputs, initial_state=states, **_offsets(level), **options)

    fused, split = fused_kernel(name, value), HeadSplit(context, value.shape[2])
    inputs = split.scatter(*(tensor.flatten(0, 1) for tensor in (query, key, value, g, beta)))
    output = _scan(context, inputs, many if fused else _one_by_one(one)) if inputs[2].numel() else idle(inputs[2])
    return split.gather(output, value.shape[0] * value.shape[1]).reshape(value.shape)


def mamba2(
    context: MixerContext,
    stock: Callable[..., tuple[Tensor, Tensor]],
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, torch.inf),
) -> Tensor:
    """Replace `mamba2_chunk_scan`, keeping its names: the input x, the step dt, the decay A, and the maps B and C."""
    shape = hidden_states.shape
    fused, split = fused_kernel("simple_gla", hidden_states), HeadSplit(context, shape[2])
    decay, skip, bias = A[split.own], *(None if tensor is None else tensor[split.own] for tensor in (D, dt_bias))

    def one(inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
        x, step, into_state, from_state = inputs
        options = {"D": skip, "dt_bias": bias, "dt_softplus": dt_softplus, "dt_limit": dt_limit}
        states = {"initial_states": state, "return_final_states": True}
        return stock(x, step, decay, into_state, from_state, min(chunk_size, _TORCH_CHUNK), **options, **states)

    def many(inputs: Sequence[Tensor], states: Tensor | None, level: _Level) -> tuple[Tensor, Tensor]:
        """Mamba2 is gated linear attention with q = C, k = B, v = dt x and the log decay dt A."""
        assert fused is not None
        x, step, into_state, from_state = inputs
        step = step.float() if bias is None else step.float() + bias
        step = (F.softplus(step) if dt_softplus else step).clamp(*dt_limit)
        given = from_state, into_state, (x * step[..., None]).to(x.dtype), step * decay
        output, last = fused(*given, scale=1.0, initial_state=states, output_final_state=True, **_offsets(level))
        return output if skip is None else output + skip[:, None] * x, last

    inputs = split.scatter(*(tensor.flatten(0, 1) for tensor in (hidden_states, dt, B, C)))
    kernel = many if fused else _one_by_one(one)
    output = _scan(context, inputs, kernel) if len(decay) else idle(inputs[0], decay, skip, bias)
    # The torch function returns fp32, and every rank must send the same dtype.
    output = output.to(hidden_states.dtype if fused else torch.float32)
    return split.gather(output, shape[0] * shape[1]).reshape(shape)


def _offsets(level: _Level) -> dict[str, Tensor]:
    return {"cu_seqlens": level.offsets, "cu_seqlens_cpu": level.host_offsets}


def _scan(context: MixerContext, inputs: Sequence[Tensor], kernel: Kernel) -> Tensor:
    walk = context.derived("scan", lambda: _plan_walk(context.batch.tree, inputs[0].device))
    sizes = [sum(level.lengths) for level in walk.levels]
    # Split once, since the gradient of each separate slice would be as large as the whole.
    parts = zip(*(tensor.index_select(0, walk.by_depth)[None].split(sizes, dim=1) for tensor in inputs), strict=True)
    outputs, states = [], None
    for level, own in zip(walk.levels, parts, strict=True):
        output, states = kernel(own, None if states is None else states.index_select(0, level.parents), level)
        outputs.append(output[0])
    return torch.cat(outputs).index_select(0, walk.back)


def _one_by_one(scan: Callable[[Sequence[Tensor], Tensor | None], tuple[Tensor, Tensor]]) -> Kernel:
    def kernel(inputs: Sequence[Tensor], states: Tensor | None, level: _Level) -> tuple[Tensor, Tensor]:
        segments = zip(*(tensor.split(level.lengths, dim=1) for tensor in inputs), strict=True)
        first_states = itertools.repeat(None) if states is None else states.split(1)
        outputs, last_states = zip(*map(scan, segments, first_states), strict=True)
        return torch.cat(outputs, dim=1), torch.cat(last_states)

    return kernel


def _plan_walk(tree: SegmentTree, device: torch.device) -> _Walk:
    def on_device(index: np.ndarray) -> Tensor:
        return moved(torch.from_numpy(index), device)

    tokens, levels = tree.levels()
    by_depth, own = np.argsort(arrival_order(tree))[tokens], []
    for level in levels:
        offsets = np.cumsum([0, *level.lengths])
        own.append(_Level(level.lengths, on_device(offsets), torch.from_numpy(offsets), on_device(level.parents)))
    return _Walk(on_device(by_depth), on_device(np.argsort(by_depth)), own)
