"""`optimizer=adamw8bit` is AdamW with moments of one byte each (Dettmers et al., 2022), and uses torchao's kernel.

A block of values shares one scale. No block spans two rows of a tensor, and FSDP and EP both split tensors between
rows. So the state is quantized alike in any layout, and its codes and scales are sharded and saved as the weight is.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from app.compat.adam8bit import adamw_update, as_quantized
from app.model.weights.reading import local_part

_MOMENTS = {"exp_avg": True, "exp_avg_sq": False}  # the value says whether the moment is signed
_LARGEST_BLOCK, _SMALLEST_BLOCK = 256, 4
_SMALLEST_QUANTIZED = 4096
# On a CPU, compiling takes seconds for each size of tensor, which a small one does not repay.
SMALLEST_COMPILED = 2**16


def block_size(weight: Tensor) -> int | None:
    """Return None if the state stays in fp32: for a vector, a small matrix, or a row length not divisible by 4."""
    block = math.gcd(math.prod(weight.shape[1:]), _LARGEST_BLOCK)
    return block if block >= _SMALLEST_BLOCK and weight.numel() >= _SMALLEST_QUANTIZED else None


def state_bytes(weight: Tensor) -> int:
    block = block_size(weight)
    return len(_MOMENTS) * (4 * weight.numel() if block is None else weight.numel() + 4 * weight.numel() // block)


class AdamW8bit(torch.optim.Optimizer):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
        compiled: bool = False,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})
        self._compiled = compiled

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            # The learning rate is passed as a tensor, so that a new value does not recompile the update.
            settings = torch.tensor(float(group["lr"])), *group["betas"], group["weight_decay"], group["eps"]
            for weight in group["params"]:
                if weight.grad is not None:
                    state = self.state[weight] = self.state[weight] or _new_state(weight)
                    state["step"] += 1
                    self._update(weight, weight.grad, state, settings)

    def _update(self, weight: Tensor, grad: Tensor, state: dict[str, Tensor], settings: tuple[object, ...]) -> None:
        values = local_part(weight).detach().view(-1)
        if not len(values):
            return
        moments = (_moment(state, name) for name in _MOMENTS)
        arguments = values, local_part(grad).reshape(-1), state["step"], *moments, *settings
        adamw_update(self._compiled and (values.is_cuda or len(values) >= SMALLEST_COMPILED))(*arguments)


def _new_state(weight: Tensor) -> dict[str, Tensor]:
    state, block = {"step": torch.tensor(0.0)}, block_size(weight)
    for name in _MOMENTS:
        if block is None:
            state[name] = torch.zeros_like(weight)
        else:
            state[f"{name}_codes"] = torch.zeros_like(weight, dtype=torch.uint8)
            state[f"{name}_scales"] = _zeros_by_row(weight, math.prod(weight.shape[1:]) // block)
    return state


def _zeros_by_row(weight: Tensor, columns: int) -> Tensor:
    own = torch.zeros(len(local_part(weight)), columns, device=weight.device)
    if not isinstance(weight, DTensor):
        return own
    shape = torch.Size([len(weight), columns])
    return DTensor.from_local(own, weight.device_mesh, weight.placements, shape=shape, stride=(columns, 1))


def _moment(state: dict[str, Tensor], name: str) -> Tensor:
    if name in state:
        return local_part(state[name]).view(-1)
    return as_quantized(local_part(state[f"{name}_codes"]), local_part(state[f"{name}_scales"]), _MOMENTS[name])
