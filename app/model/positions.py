"""How far a model's positions may go, by its config."""

import sys

from transformers import PreTrainedConfig


def rope_limits(text: PreTrainedConfig) -> dict[str, int]:
    """The kinds of RoPE that choose their frequencies by the largest position in a call, and past which length."""
    context, rope, limits = _context(text), getattr(text, "rope_parameters", None) or {}, {}
    for parameters in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if parameters.get("rope_type") == "dynamic":
            limits["dynamic"] = context
        elif parameters.get("rope_type") == "longrope":
            limits["longrope"] = parameters.get("original_max_position_embeddings", context)
    return limits


def safe_width(text: PreTrainedConfig) -> int:
    """The widest row whose padding may take the positions after its sample's without changing the result."""
    return min([_context(text), *rope_limits(text).values()])


def _context(text: PreTrainedConfig) -> int:
    return getattr(text, "max_position_embeddings", None) or sys.maxsize
