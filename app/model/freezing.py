"""This module freezes parameters and turns dropout off."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn
from transformers import PreTrainedModel

from app.messages import UserError


def freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    """Freeze the parameters that match. A tied parameter matches under either of its names."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        if not (matched := [name for name in parameters if _matches(name, pattern)]):
            names = list(parameters)
            raise UserError(
                f"model.freeze: no parameter matches {pattern}. A pattern stands for whole dot-separated parts of a "
                f"name, and may have the shell's wildcards. The model's names are like {names[0]} and "
                f"{names[len(names) // 2]}."
            )
        for name in matched:
            parameters[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise UserError("model.freeze matches every parameter, which leaves nothing to train.")


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")


def without_dropout(model: PreTrainedModel, adapters_too: bool = False) -> None:
    """Turn dropout off. Unlike `eval()`, this by default keeps an adapter's dropout, which the user asked for."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout) and (adapters_too or ".lora_dropout" not in name):
            module.p = 0.0
        for key, value in vars(module).items():
            if isinstance(value, float) and ("dropout" in key or "jitter" in key):
                setattr(module, key, 0.0)
