"""This module wraps the private steps of transformers' `generate` that a decoding loop of one's own needs."""

from typing import Any

from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel


def prefill(model: PreTrainedModel, input_ids: Tensor, settings: GenerationConfig, inputs: dict[str, Any]) -> Any:
    """Run the model on the part of the prompts that is not in its cache yet."""
    return model._prefill(input_ids, settings, inputs)


def next_inputs(model: PreTrainedModel, outputs: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """Return the inputs with the new cache, and with the mask and the positions one token longer."""
    return model._update_model_kwargs_for_generation(outputs, inputs)
