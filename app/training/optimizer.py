"""The optimizer and its learning rate."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from app import plugins
from app.config import Optimizer, OptimizerConfig, Schedule
from app.messages import UserError
from app.training.adam8bit import AdamW8bit

# Keys of the schema, which any optimizer receives if its constructor names them.
_SETTINGS = ("betas", "eps", "weight_decay")


def build_optimizer(model: nn.Module, config: OptimizerConfig) -> torch.optim.Optimizer:
    """That of `optimizer._target_`, or else of `optimizer.name`. Biases and norm weights do not decay."""
    kind = _optimizer_class(config)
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


def _optimizer_class(config: OptimizerConfig) -> Callable[..., Any]:
    if config._target_ is not None:
        return plugins.load(config._target_, "optimizer._target_")
    return AdamW8bit if config.name is Optimizer.adamw8bit else functools.partial(torch.optim.AdamW, fused=True)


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


def update(optimizer: torch.optim.Optimizer, lr: float) -> None:
    """Apply the gradient and clear it."""
    for group in optimizer.param_groups:
        group["lr"] = lr
    optimizer.step()
    optimizer.zero_grad()
