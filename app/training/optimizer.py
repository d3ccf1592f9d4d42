"""The optimizer and its learning rate."""

import functools
import math
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from app import plugins
from app.config import Optimizer, OptimizerConfig, Schedule
from app.config.routes import PLAIN
from app.messages import UserError
from app.model.weights import local_part
from app.parallel.grad_norm import clip_factor, scale_gradients
from app.training.adam8bit import AdamW8bit

# Keys of the schema, which any optimizer receives if its constructor names them.
_SETTINGS = ("betas", "eps", "weight_decay")
# A smaller tensor's update takes less time than a Triton launch, so it goes with the others through torch's kernel.
SMALLEST_IN_TRITON = 2**19


def build_optimizer(model: nn.Module, config: OptimizerConfig, route: str = PLAIN.optimizer) -> torch.optim.Optimizer:
    """That of `optimizer._target_`, or else of `optimizer.name`. Biases and norm weights do not decay."""
    kind = _optimizer_class(config, route)
    settings = plugins.accepted_settings(kind, config, _SETTINGS, "optimizer")
    if "betas" in settings:
        settings["betas"] = tuple(settings["betas"])

    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    no_decay = {"weight_decay": 0.0} if "weight_decay" in settings else {}
    groups: list[dict[str, Any]] = [
        {"params": [p for p in parameters if p.ndim > 1]},
        {"params": [p for p in parameters if p.ndim <= 1], **no_decay},
    ]
    options = {"lr": config.lr, **settings, **config.options}
    optimizer = plugins.construct(kind, "optimizer", [group for group in groups if group["params"]], **options)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UserError(f"optimizer._target_ must make a torch.optim.Optimizer, not {type(optimizer).__name__}.")
    return optimizer


def _optimizer_class(config: OptimizerConfig, route: str) -> Callable[..., Any]:
    if config._target_ is not None:
        return plugins.load(config._target_, "optimizer._target_")
    if config.name is Optimizer.adamw8bit:
        return functools.partial(AdamW8bit, compiled=route == "compiled")
    return functools.partial(torch.optim.AdamW, foreach=False, fused=route != PLAIN.optimizer)


def learning_rate(step: int, steps: int, config: OptimizerConfig) -> float:
    """For a step that is counted from 1. No step has a learning rate of zero, so none is wasted."""
    warmup = math.ceil(config.warmup_ratio * steps) if config.warmup_steps is None else config.warmup_steps
    if step <= warmup:
        return config.lr * step / warmup
    progress = (step - warmup - 1) / (steps - warmup)
    left = {
        Schedule.cosine: (1 + math.cos(math.pi * progress)) / 2,
        Schedule.linear: 1 - progress,
        Schedule.constant: 1.0,
    }[config.schedule]
    return config.lr * (config.min_lr_ratio + (1 - config.min_lr_ratio) * left)


class WorkingCopies(Protocol):
    def copy_to_write(self, master: nn.Parameter) -> Tensor | None: ...


class Updater:
    """Clips the gradient, applies it and clears it. The optimizer's state has the same form on every route."""

    def __init__(self, model: nn.Module, config: OptimizerConfig, route: str, copies: WorkingCopies) -> None:
        self.optimizer = build_optimizer(model, config, route)
        self._model, self._max_norm, self._copies = model, config.max_grad_norm, copies
        self._in_triton = route == "triton"
        self._steps: dict[nn.Parameter, int] = {}  # the state has them too, but on the device

    def step(self, lr: float, grad_norm: float) -> None:
        factor = clip_factor(grad_norm, self._max_norm)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
            for weight in group["params"] if self._in_triton else ():
                if weight.grad is not None and _suits_triton(local_part(weight)):
                    self._update_in_triton(weight, factor, group)
        scale_gradients(self._model, factor)
        self.optimizer.step()
        self.optimizer.zero_grad()

    @torch.no_grad()
    def _update_in_triton(self, weight: nn.Parameter, factor: float, group: dict[str, Any]) -> None:
        """The gradient is cleared, so that torch's optimizer passes over the weight."""
        from app.model.kernels.adamw import adamw_  # which imports Triton

        state = self.optimizer.state[weight]
        if weight not in self._steps:
            self._steps[weight] = int(state["step"]) if state else 0
        if not state:
            state["step"] = torch.zeros((), device=weight.device)
            state.update(exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        self._steps[weight] += 1
        state["step"] += 1
        assert weight.grad is not None
        gradient, weight.grad = local_part(weight.grad).contiguous(), None
        moments = local_part(state["exp_avg"]), local_part(state["exp_avg_sq"])
        copy = self._copies.copy_to_write(weight)
        adamw_(local_part(weight), gradient, moments, copy, self._steps[weight], factor, group)


def _suits_triton(weight: Tensor) -> bool:
    return weight.numel() >= SMALLEST_IN_TRITON and weight.is_contiguous()
