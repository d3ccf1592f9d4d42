"""torchao's 8-bit Adam, one tensor at a time. Its optimizer classes would choose the blocks by each rank's shard."""

import functools
import warnings
from collections.abc import Callable

import torch
from torch import Tensor


def as_quantized(codes: Tensor, scales: Tensor, signed: bool) -> Tensor:
    """A flat view of a moment, which is dequantized when it is read and quantized when it is written."""
    from torchao.optim.subclass_8bit import OptimState8bit

    return OptimState8bit(codes.view(-1), scales.view(-1), _code_values(signed, codes.device), signed, torch.float32)


@functools.cache
def _code_values(signed: bool, device: torch.device) -> Tensor:
    from torchao.optim.subclass_8bit import get_qmap_signed, get_qmap_unsigned

    return torch.tensor(get_qmap_signed() if signed else get_qmap_unsigned(), dtype=torch.float32, device=device)


@functools.cache
def adamw_update(compiled: bool) -> Callable[..., None]:
    """Takes a weight, its gradient, the step, both moments, the learning rate, both betas, the decay and epsilon."""
    from torch._dynamo.utils import disable_cache_limit
    from torchao.optim.adam import single_param_adam

    warnings.filterwarnings("ignore", "OptimState8bit does not implement _stable_hash_for_caching")
    kernel = torch.compile(single_param_adam, fullgraph=True, dynamic=False) if compiled else single_param_adam

    def update(weight: Tensor, grad: Tensor, step: Tensor, first: Tensor, second: Tensor, *settings: object) -> None:
        with disable_cache_limit():  # there is one graph for each size of tensor
            kernel(weight, grad, step, first, second, None, *settings, True, False)

    return update
