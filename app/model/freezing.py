"""`model.freeze`: the parameters that full fine-tuning leaves as they are."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from app.messages import UserError


def freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    """A tied parameter is frozen under either of its names."""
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
