"""The proportions of a model's arithmetic, for balancing ranks."""

from transformers import PreTrainedConfig

from app.batching.costs import Costs
from app.model.traits import Architecture


def estimate_costs(config: PreTrainedConfig) -> Costs:
    """Assumes a gated MLP."""
    try:
        sizes = Architecture(config).sizes
    except Exception:  # the ranks are then balanced by their tokens alone, and the planner has said why
        return Costs()
    layer = sizes.hidden * (2 * (sizes.queries + sizes.keys) + 3 * sizes.inner)
    return Costs(per_key=2 * sizes.queries / layer, per_target=sizes.hidden * sizes.vocabulary / (layer * sizes.layers))
