"""This module implements the experts function that Spanloom registers with transformers.

Each token becomes one row for each expert that it goes to. The rows are sorted by expert, so that a projection is one
grouped matrix product. The plain route, "loop", takes one expert at a time. Unless the experts have adapters, are in
NF4 or are split over ranks, it is the model's own code.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from app.compat.layers import activate, grouped_mm, normalize_output, own_loop, set_experts_function
from app.model.experts.balance import reported
from app.model.kernels.switch import active
from app.model.traits import expert_projections
from app.model.weights.quantize_nf4 import Nf4Weight, nf4_weight
from app.model.weights.reading import local_part

Compute = Callable[[Tensor, Tensor], Tensor]
"""A compute function takes rows sorted by expert and each expert's row count, and returns the rows' outputs."""
Dispatch = Callable[[Tensor, Tensor, Compute], Tensor]
"""A dispatch function does the same for the experts of all ranks, given the compute function of this rank's experts."""

DEQUANTIZED_AT_ONCE = 2**26
_ALIGNMENT = 8  # `grouped_mm` takes only rows that are a multiple of 16 bytes long


def use_own_function(experts: nn.Module, dispatch: Dispatch | None = None) -> None:
    vars(experts)["dispatch_rows"] = dispatch
    set_experts_function(experts, "spanloom", _experts_forward)


def _experts_forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    top_k_index = reported(top_k_index)
    is_adapted = any(hasattr(experts, f"{name}_lora_scaling") for name in expert_projections(experts))
    is_stock = experts.dispatch_rows is None and not is_adapted and not is_quantized(experts)
    if is_stock and active().experts == "loop":
        return own_loop(experts)(experts, hidden_states, top_k_index, top_k_weights)
    tokens, top_k = top_k_index.shape
    expert_ids, order = top_k_index.flatten().long().sort(stable=True)
    counts = expert_ids.new_zeros(experts.num_experts).index_add_(0, expert_ids, torch.ones_like(expert_ids))
    rows, compute = hidden_states[order // top_k], functools.partial(_own_experts, experts)
    rows = compute(rows, counts) if experts.dispatch_rows is None else experts.dispatch_rows(rows, counts, compute)
    by_token = unsorted(normalize_output(experts, rows, expert_ids), order).unflatten(0, (tokens, top_k))
    return (by_token * top_k_weights[..., None]).sum(dim=1).to(hidden_states.dtype)


def is_quantized(experts: nn.Module) -> bool:
    return hasattr(experts, "nf4_shapes")


def unsorted(rows: Tensor, order: Tensor) -> Tensor:
    """Undo the permutation `rows[order]`."""
    return torch.empty_like(rows).index_copy_(0, order, rows)


def _own_experts(experts: Any, rows: Tensor, counts: Tensor) -> Tensor:
    if rows.shape[0] == 0:  # under EP. The weights must still get a gradient, and the kernel takes no empty matrix.
        return _own_experts(experts, F.pad(rows, (0, 0, 0, 1)), F.pad(counts[1:], (1, 0), value=1))[:0]
    first, second = expert_projections(experts)
    return _project(experts, second, activate(experts, _project(experts, first, rows, counts)), counts)


def _project(experts: Any, name: str, rows: Tensor, counts: Tensor) -> Tensor:
    ends = counts.cumsum(0, dtype=torch.int32)
    if (quantized := nf4_weight(experts, name)) is not None:
        output = _nf4_project(rows, *quantized, ends, experts.is_transposed)
    else:
        weight = local_part(getattr(experts, name))
        output = _multiply(rows, weight if experts.is_transposed else weight.mT, ends)
    if experts.has_bias:
        expert_ids = torch.bucketize(torch.arange(rows.shape[0], device=rows.device), ends.long(), right=True)
        # The cast makes the backward pass sum the gradients of an expert's many rows in fp32.
        output = output + local_part(getattr(experts, f"{name}_bias")).float()[expert_ids].to(output.dtype)
    if (scaling := getattr(experts, f"{name}_lora_scaling", None)) is not None:
        a, b = (local_part(getattr(experts, f"{name}_lora_{factor}")) for factor in "AB")
        if short := -a.shape[1] % _ALIGNMENT:
            a, b = F.pad(a, (0, 0, 0, short)), F.pad(b, (0, short))
        output = output + _multiply(_multiply(rows, a.mT, ends) * scaling, b.mT, ends)
    return output


def _multiply(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Multiply each expert's rows by its matrix. `matrices` are [experts, in, out]."""
    if active().experts == "grouped":
        return grouped_mm(rows, matrices, ends)
    parts = rows.to(matrices.dtype).tensor_split(ends[:-1].tolist())
    return torch.cat([part @ matrix for part, matrix in zip(parts, matrices.unbind(), strict=True)])


class _Nf4Experts(torch.autograd.Function):
    """NF4 experts are dequantized a few at a time, and again in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, codes: Tensor, scales: Tensor, shape: Sequence[int], ends: Tensor, in_by_out: bool
    ) -> Tensor:
        ctx.save_for_backward(codes, scales, ends)
        ctx.shape, ctx.in_by_out, ctx.bounds = shape, in_by_out, row_bounds(ends, len(rows))
        return _nf4_grouped_mm(rows, Nf4Weight(codes, scales, shape), ends, ctx.bounds, transpose=not in_by_out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        codes, scales, ends = ctx.saved_tensors
        weight = Nf4Weight(codes, scales, ctx.shape)
        return _nf4_grouped_mm(grad.contiguous(), weight, ends, ctx.bounds, transpose=ctx.in_by_out), *[None] * 5


_nf4_project = torch.compiler.disable(_Nf4Experts.apply)  # it reads the routing on the host


def row_bounds(ends: Tensor, rows: int) -> list[int]:
    """Return each expert's first row, followed by the number of rows. This makes the host wait for the GPU."""
    return [0, *ends[:-1].tolist(), rows]


def _nf4_grouped_mm(rows: Tensor, weight: Nf4Weight, ends: Tensor, bounds: list[int], transpose: bool) -> Tensor:
    at_once, outputs = max(DEQUANTIZED_AT_ONCE // math.prod(weight.shape), 1), []
    for first, last in itertools.pairwise([*range(0, len(ends), at_once), len(ends)]):
        if (start := bounds[first]) < (end := bounds[last]):
            matrices = Nf4Weight(weight.codes[first:last], weight.scales[first:last], weight.shape).dequantized()
            outputs.append(_multiply(rows[start:end], matrices.mT if transpose else matrices, ends[first:last] - start))
            del matrices  # or two groups of experts would be held while the next is dequantized
    return torch.cat(outputs)
