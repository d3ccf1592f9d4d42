"""What a registered experts function needs of transformers' private names."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def set_experts_function(experts: Any, name: str, function: Callable[..., Tensor]) -> None:
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register(name, function)
    experts.config._experts_implementation = name


def own_loop(experts: Any) -> Callable[..., Tensor]:
    """Return the class's own forward pass, which takes one expert at a time, as an unbound function."""
    return type(experts).forward.__wrapped__


def activate(experts: Any, projected: Tensor) -> Tensor:
    """What lies between an expert's two projections."""
    return experts._apply_gate(projected) if experts.has_gate else experts.act_fn(projected)


def normalize_output(experts: Any, output: Tensor, expert_ids: Tensor) -> Tensor:
    has_norm = getattr(experts, "has_post_expert_norm", False)
    return experts._apply_post_expert_norm(output, expert_ids) if has_norm else output


def grouped_mm(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """torch's, or a loop on a device that lacks it. `matrices` are [groups, in, out]."""
    from transformers.integrations.moe import _grouped_mm

    return _grouped_mm(rows, matrices, offs=ends)
