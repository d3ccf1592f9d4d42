"""This module rounds trained values to a 16-bit type without bias.

A bf16 base's values lie on bf16's grid, so rounding to the nearest value takes every small update back to where it
began. Here a value that has moved a tenth of the way to its neighbour becomes that neighbour one time in ten.
"""

import hashlib

import numpy as np
import torch
from torch import Tensor

from app.arithmetic import ceil_div

_CHUNK = 2**18  # the temporaries of this many values stay in the processor's cache
_SAMPLED = 2**12


def rounded(values: Tensor, dtype: torch.dtype, name: str, original: Tensor | None = None) -> Tensor:
    """Return `values` in `dtype`. Those that equal the base's `original` are converted as the base's would be.

    The random numbers depend only on `name` and `original`, so every process writes the same bytes. They depend on
    `original` so that a model that is trained and exported again does not have the same values rounded up each time.
    `values` may have more or fewer rows than `original`.
    """
    if dtype.itemsize >= values.dtype.itemsize:
        return values.to(dtype)
    flat = values.reshape(-1)
    before = flat[:0] if original is None else original.reshape(-1)[: len(flat)]
    sample = before[:: max(1, len(before) // _SAMPLED)].float().contiguous().numpy().tobytes()
    generator = np.random.PCG64(int.from_bytes(hashlib.sha256(name.encode() + sample).digest()))
    result = torch.empty(len(flat), dtype=dtype)
    for start in range(0, len(flat), _CHUNK):
        new, old, out = (tensor[start : start + _CHUNK] for tensor in (flat, before, result))
        draws = generator.random_raw(ceil_div(len(new), 4)).view(np.uint16)
        is_unchanged = new[: len(old)] == old
        if len(old) < len(new) or not is_unchanged.all():
            out.copy_(_stochastic(new, dtype, torch.from_numpy(draws[: len(new)]).float() / 2**16))
        out[: len(old)] = torch.where(is_unchanged, old.to(dtype), out[: len(old)])
    return result.view(values.shape)


def _stochastic(values: Tensor, dtype: torch.dtype, uniform: Tensor) -> Tensor:
    """Choose between each value's two neighbours in `dtype`. Adding 1 to a float's bits steps away from zero."""
    nearest = values.to(dtype)
    inner = nearest.view(torch.int16) - (nearest.abs() > values.abs()).short()
    low, high = (bits.view(dtype).to(values.dtype) for bits in (inner, inner + 1))
    chosen = (inner + (uniform < (values - low) / (high - low))).view(dtype)
    return torch.where(nearest.isfinite(), chosen, nearest)
