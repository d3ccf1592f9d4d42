"""The proportions of a model's arithmetic, for balancing ranks."""

from transformers import PreTrainedConfig

from app.batching.costs import Costs
from app.model.traits import Architecture


def estimate_costs(config: PreTrainedConfig) -> Costs:
    """Assumes a gated MLP."""
    sizes = Architecture(config).sizes
    layer = sizes.hidden * (2 * (sizes.queries + sizes.keys) + 3 * sizes.inner)
    return Costs(per_key=2 * sizes.queries / layer, per_target=sizes.hidden * sizes.vocabulary / (layer * sizes.layers))
