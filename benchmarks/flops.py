"""The arithmetic that a step needs, which is the numerator of MFU."""

from collections.abc import Iterable, Sequence
from typing import Any

from transformers import PreTrainedConfig

H100_FLOPS = 989e12  # dense bf16, SXM


def needed_flops(
    config: PreTrainedConfig, samples: Iterable[tuple[Sequence[int], Sequence[int]]], frozen: bool = False
) -> float:
    """The forward and backward passes of a dense model over (input_ids, labels) pairs.

    Each distinct prefix counts once, attention is causal, and only supervised tokens have logits. Recomputation
    does not count. Under an adapter the weights are `frozen`, and have no gradients; its own products do not count.
    """
    width = config.num_attention_heads * config.head_dim
    matrices = config.hidden_size * 2 * (width + config.num_key_value_heads * config.head_dim)
    matrices += 3 * config.hidden_size * config.intermediate_size
    prefix_tree: dict[int, Any] = {}
    by_weights = by_keys = 0
    for input_ids, labels in samples:
        node = prefix_tree
        for keys, token in enumerate(input_ids, start=1):
            if token not in node:
                by_weights += config.num_hidden_layers * matrices
                by_keys += config.num_hidden_layers * 2 * width * keys
            node = node.setdefault(token, {})
        by_weights += config.hidden_size * config.vocab_size * sum(label != -100 for label in labels)
    return (4 if frozen else 6) * by_weights + 6 * by_keys
