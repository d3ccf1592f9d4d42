"""This module runs torchao's 8-bit Adam per tensor, as its optimizers would choose the blocks by each rank's shard."""

import functools
import warnings
from collections.abc import Callable

import torch
from torch import Tensor


def as_quantized(codes: Tensor, scales: Tensor, signed: bool) -> Tensor:
    """Return a flat view of a moment, which is dequantized when it is read and quantized when it is written."""
    from torchao.optim.subclass_8bit import OptimState8bit

    return OptimState8bit(codes.view(-1), scales.view(-1), _code_values(signed, codes.device), signed, torch.float32)


@functools.cache
def _code_values(signed: bool, device: torch.device) -> Tensor:
    from torchao.optim.subclass_8bit import get_qmap_signed, get_qmap_unsigned

    return torch.tensor(get_qmap_signed() if signed else get_qmap_unsigned(), dtype=torch.float32, device=device)


@functools.cache
def adamw_update(compiled: bool) -> Callable[..., None]:
    """Return the function that updates one weight. Its `settings` are the lr, both betas, weight decay and epsilon."""
    from torch._dynamo.utils import disable_cache_limit
    from torchao.optim.adam import single_param_adam

    warnings.filterwarnings("ignore", "OptimState8bit does not implement _stable_hash_for_caching")
    kernel = torch.compile(single_param_adam, fullgraph=True, dynamic=False) if compiled else single_param_adam

    def update(weight: Tensor, grad: Tensor, step: Tensor, first: Tensor, second: Tensor, *settings: object) -> None:
        with disable_cache_limit():  # there is one graph for each size of tensor
            kernel(weight, grad, step, first, second, None, *settings, True, False)

    return update
