"""This module builds the optimizer, schedules its learning rate and applies its updates."""

import functools
import math
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel

from app import plugins
from app.config import Optimizer, OptimizerConfig, Schedule
from app.config.execution import PLAIN
from app.config.schedule import Phases
from app.messages import UserError
from app.model.traits import ModelTraits
from app.model.weights.reading import local_part
from app.parallel.parallelize import clip_factor, scale_gradients
from app.training.adam8bit import AdamW8bit
from app.training.muon import MUON_GROUP, MuonWithAdamW

# Any optimizer receives these config keys if its constructor names them.
_SETTINGS = ("betas", "eps", "weight_decay")
# A smaller tensor's update takes less time than a Triton launch, so it goes with the others through torch's kernel.
SMALLEST_IN_TRITON = 2**19


def build_optimizer(
    model: nn.Module, config: OptimizerConfig, route: str = PLAIN.optimizer, ranks: dist.ProcessGroup | None = None
) -> torch.optim.Optimizer:
    """Build `optimizer._target_` if it is set, or else `optimizer.name`. Biases and norm weights do not decay."""
    kind = _optimizer_class(config, route, ranks)
    settings = plugins.accepted_settings(kind, config, _SETTINGS, "optimizer")
    if "betas" in settings:
        settings["betas"] = tuple(settings["betas"])

    matrices = muon_matrices(model, config)
    taken = set(matrices)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad and parameter not in taken]
    no_decay = {"weight_decay": 0.0} if "weight_decay" in settings else {}
    groups: list[dict[str, Any]] = [
        {"params": [p for p in parameters if p.ndim > 1]},
        {"params": [p for p in parameters if p.ndim <= 1], **no_decay},
        {"params": matrices, MUON_GROUP: True},
    ]
    options = {"lr": config.lr, **settings, **config.options}
    optimizer = plugins.construct(kind, "optimizer", [group for group in groups if group["params"]], **options)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UserError(f"optimizer._target_ must make a torch.optim.Optimizer, not {type(optimizer).__name__}.")
    return optimizer


def muon_matrices(model: nn.Module, config: OptimizerConfig) -> list[nn.Parameter]:
    """Return the parameters that take Muon's update. The bare module of a start-up check has none."""
    uses_muon = config.name is Optimizer.muon and isinstance(model, PreTrainedModel)
    return ModelTraits(model).layer_matrices if uses_muon else []


def _optimizer_class(config: OptimizerConfig, route: str, ranks: dist.ProcessGroup | None) -> Callable[..., Any]:
    if config._target_ is not None:
        return plugins.load(config._target_, "optimizer._target_")
    if config.name is Optimizer.adamw8bit:
        return functools.partial(AdamW8bit, compiled=route == "compiled")
    if config.name is Optimizer.muon:
        return functools.partial(MuonWithAdamW, fused=route != PLAIN.optimizer, replicas=ranks)
    return functools.partial(torch.optim.AdamW, foreach=False, fused=route != PLAIN.optimizer)


def learning_rate(step: int, steps: int, config: OptimizerConfig, first_steps: int | None = None) -> float:
    """Return the learning rate of a step, counted from 1. It is never zero, so no step is wasted."""
    phases = Phases.of(config, steps, first_steps)
    if step <= phases.warmup:
        return config.lr * step / phases.warmup
    if step <= phases.stable:
        return config.lr
    progress = (step - phases.stable - 1) / (steps - phases.stable)
    left = {
        Schedule.cosine: (1 + math.cos(math.pi * progress)) / 2,
        Schedule.linear: 1 - progress,
        Schedule.constant: 1.0,
        Schedule.wsd: 1 - progress,
    }[config.schedule]
    return config.lr * (config.min_lr_ratio + (1 - config.min_lr_ratio) * left)


class WorkingCopies(Protocol):
    def copy_to_write(self, master: nn.Parameter) -> Tensor | None: ...


class Updater:
    """An updater clips, applies and clears the gradient. The optimizer's state has the same form on every route."""

    def __init__(
        self,
        model: nn.Module,
        config: OptimizerConfig,
        route: str,
        copies: WorkingCopies,
        ranks: dist.ProcessGroup | None = None,
    ) -> None:
        """Under Muon, the `ranks` of an unsharded model divide its matrices among themselves."""
        self.optimizer = build_optimizer(model, config, route, ranks)
        self._model, self._max_norm, self._copies = model, config.max_grad_norm, copies
        self._in_triton = route == "triton"
        self._steps: dict[nn.Parameter, int] = {}  # the optimizer's state has these counts only on the device

    def step(self, lr: float, grad_norm: float) -> None:
        factor = clip_factor(grad_norm, self._max_norm)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
            for weight in group["params"] if self._in_triton and not group.get(MUON_GROUP) else ():
                if weight.grad is not None and _suits_triton(local_part(weight)):
                    self._update_in_triton(weight, factor, group)
        scale_gradients(self._model, factor)
        self.optimizer.step()
        self.optimizer.zero_grad()

    @torch.no_grad()
    def _update_in_triton(self, weight: nn.Parameter, factor: float, group: dict[str, Any]) -> None:
        """Update one weight with the Triton kernel, and clear its gradient so that torch's optimizer skips it."""
        from app.model.kernels.adamw import adamw_  # imported late, since it imports Triton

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
