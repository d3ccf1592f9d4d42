"""One Triton kernel clips the gradient, takes the AdamW step and writes the weight's bf16 copy, in a single pass."""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

_BLOCK, _WARPS = 2048, 8


@triton.jit
def adamw_kernel(
    weights: tl.tensor,
    gradients: tl.tensor,
    first_moments: tl.tensor,
    second_moments: tl.tensor,
    copies: tl.tensor,
    size: tl.tensor,
    clip_factor: tl.tensor,
    first_rate: tl.tensor,
    second_rate: tl.tensor,
    kept_share: tl.tensor,
    step_size: tl.tensor,
    second_correction: tl.tensor,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = places < size
    gradient = tl.load(gradients + places, mask=inside) * clip_factor
    first = tl.load(first_moments + places, mask=inside)
    second = tl.load(second_moments + places, mask=inside)
    first += first_rate * (gradient - first)
    second += second_rate * (gradient * gradient - second)
    weight = tl.load(weights + places, mask=inside) * kept_share
    weight -= step_size * first / (tl.sqrt_rn(second) / second_correction + eps)
    tl.store(first_moments + places, first, mask=inside)
    tl.store(second_moments + places, second, mask=inside)
    tl.store(weights + places, weight, mask=inside)
    if copies is not None:
        tl.store(copies + places, weight.to(copies.dtype.element_ty), mask=inside)


def adamw_(
    weight: Tensor,
    gradient: Tensor,
    moments: tuple[Tensor, Tensor],
    copy: Tensor | None,
    step: int,
    clip_factor: float,
    settings: dict[str, Any],
) -> None:
    """Update contiguous tensors in place. `settings` is an AdamW parameter group, and `step` counts from 1."""
    lr = settings["lr"]
    beta1, beta2 = settings["betas"]
    rates = 1 - beta1, 1 - beta2
    factors = 1 - lr * settings["weight_decay"], lr / (1 - beta1**step), math.sqrt(1 - beta2**step)
    scalars = map(float, (clip_factor, *rates, *factors, settings["eps"]))
    grid = (triton.cdiv(weight.numel(), _BLOCK),)
    adamw_kernel[grid](weight, gradient, *moments, copy, weight.numel(), *scalars, _BLOCK, num_warps=_WARPS)
