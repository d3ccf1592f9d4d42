"""This module proves the optimizer's route at start-up, by comparing its updates with AdamW's formulas."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from app.config import Optimizer
from app.config.resolved import ResolvedConfig
from app.model.precision import WorkingWeights
from app.model.proofs.comparison import Disagreement, Results, random_values, require_agreement
from app.training.adam8bit import SMALLEST_COMPILED, block_size
from app.training.optimizer import SMALLEST_IN_TRITON, Updater

_STEPS, _CLIP_FACTOR = 3, 0.25
# Each setting is large enough that ignoring it would clearly change the update.
_SETTINGS = {"lr": 0.01, "weight_decay": 0.5, "eps": 0.05, "betas": [0.8, 0.9], "max_grad_norm": 1.0}


def prove_update(model: nn.Module, config: ResolvedConfig, route: str, device: torch.device) -> None:
    """Prove a few clipped updates of one matrix, and that the next step would compute with the updated values."""
    settings = replace(config.optimizer, **_SETTINGS)  # type: ignore[arg-type]
    is_8bit = settings.name is Optimizer.adamw8bit
    rows = SMALLEST_IN_TRITON // 1000 + 1 if route == "triton" else 9
    shape = _compiled_shape(model, device) if is_8bit else (rows, 1001)
    start = random_values(*shape, device=device)
    gradients = [random_values(*shape, device=device, seed=step) for step in range(1, _STEPS + 1)]

    def ours(route: str) -> Results:
        layer = nn.ParameterList([start.clone()])
        weights = WorkingWeights(layer, torch.bfloat16 if config.model.bf16 else torch.float32, lambda _: None)
        updater = Updater(layer, settings, route, weights)
        for gradient in gradients:
            layer[0].grad = gradient.clone()
            updater.step(settings.lr, grad_norm=1 / _CLIP_FACTOR)
        master = layer[0].detach()
        with weights.in_place():
            if not torch.allclose(layer[0].float(), master, rtol=2**-7, atol=0):
                raise Disagreement("its bf16 copy is not that of the updated weight")
        return {"update": master - start}

    def formulas() -> Results:
        weight, first, second = start, torch.zeros_like(start), torch.zeros_like(start)
        beta1, beta2 = settings.betas
        for step, whole in enumerate(gradients, start=1):
            gradient: Tensor = whole * _CLIP_FACTOR
            first = beta1 * first + (1 - beta1) * gradient
            second = beta2 * second + (1 - beta2) * gradient**2
            direction = first / (1 - beta1**step) / ((second / (1 - beta2**step)).sqrt() + settings.eps)
            weight = weight - settings.lr * (direction + settings.weight_decay * weight)
        return {"update": weight - start}

    # 8-bit moments get bf16's tolerance, and the uncompiled route shows how much error their rounding causes.
    dtype = torch.bfloat16 if is_8bit else torch.float32
    require_agreement(lambda: ours(route), formulas, dtype, lambda: ours("torch"))


def _compiled_shape(model: nn.Module, device: torch.device) -> tuple[int, ...]:
    """Return the smallest compiled shape among the model's weights, if any, since 8-bit Adam compiles once per size."""
    least = SMALLEST_COMPILED if device.type == "cpu" else 1
    sizes = [tuple(p.shape) for p in model.parameters() if p.requires_grad and block_size(p) and p.numel() >= least]
    return min(sizes, key=lambda shape: torch.Size(shape).numel(), default=(64, 64))
