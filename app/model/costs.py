"""A model's sizes and arithmetic, estimated from its config."""

from dataclasses import dataclass

from transformers import PreTrainedConfig

from app.batching.costs import Costs


@dataclass(frozen=True)
class ModelSizes:
    """What one token passes through. An error here costs time or spoils an estimate, and never accuracy."""

    layers: int
    hidden: int
    queries: int
    keys: int
    inner: int
    """Of the MLP, or of all the experts that a token goes to."""
    experts: int
    vocabulary: int

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "ModelSizes":
        text = config.get_text_config()

        def size(name: str, otherwise: int) -> int:
            value = getattr(text, name, None)
            return value if isinstance(value, int) and value > 0 else otherwise

        hidden, heads = size("hidden_size", 1024), size("num_attention_heads", 1)
        head_dim, inner = size("head_dim", hidden // heads), size("intermediate_size", 4 * hidden)
        if experts := size("num_experts_per_tok", 0):
            inner = experts * size("moe_intermediate_size", inner)
        keys = head_dim * size("num_key_value_heads", heads)
        return cls(size("num_hidden_layers", 1), hidden, head_dim * heads, keys, inner, experts, text.vocab_size)


def estimate_costs(config: PreTrainedConfig) -> Costs:
    """For balancing ranks, where only the proportions matter. Assumes a gated MLP."""
    widths = ModelSizes.of(config)
    layer = widths.hidden * (2 * (widths.queries + widths.keys) + 3 * widths.inner)
    return Costs(2 * widths.queries / layer, widths.hidden * widths.vocabulary / (layer * widths.layers))
