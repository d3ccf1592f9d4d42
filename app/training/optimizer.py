"""AdamW and its learning rate."""

import math

import torch
from torch import nn

from app.config import OptimizerConfig, Schedule


def build_optimizer(model: nn.Module, config: OptimizerConfig) -> torch.optim.AdamW:
    """Biases and norm weights do not decay."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
    ]
    betas = (config.betas[0], config.betas[1])
    return torch.optim.AdamW(groups, lr=config.lr, betas=betas, eps=config.eps, fused=True)


def learning_rate(step: int, steps: int, config: OptimizerConfig) -> float:
    """The rate of a step, which is counted from 1. No step has a rate of zero, and so none is wasted."""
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


def clip(model: nn.Module, norm: float, max_norm: float | None) -> None:
    """Scale a gradient of this `norm` down to `max_norm`. One within the limit is not touched."""
    if max_norm is not None and norm > max_norm:
        nn.utils.clip_grads_with_norm_(model.parameters(), max_norm, torch.tensor(norm))


def update(optimizer: torch.optim.Optimizer, lr: float) -> None:
    """Apply the gradient and clear it."""
    for group in optimizer.param_groups:
        group["lr"] = lr
    optimizer.step()
    optimizer.zero_grad()
