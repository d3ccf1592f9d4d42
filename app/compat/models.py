"""What building, reading and writing a model needs of transformers' private names."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import cached_file


def decoder_layer_classes(model: PreTrainedModel) -> Collection[str]:
    return model._no_split_modules or ()


def attention_implementation(model: PreTrainedModel) -> str:
    return model.config._attn_implementation


def find_file(model: str, name: str, revision: str | None, required: bool) -> str | None:
    """A file of a model's folder or repository, downloaded if need be."""
    return cached_file(model, name, revision=revision, _raise_exceptions_for_missing_entries=required)


def load_stored(model: PreTrainedModel, stored: Mapping[str, Any], dtype: torch.dtype) -> None:
    """Load some of a checkpoint's tensors into a meta model, renamed and fused as `from_pretrained` would."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.modeling_utils import LoadStateDictConfig

    settings = LoadStateDictConfig(dtype=dtype, weight_mapping=get_model_conversion_mapping(model))
    model._load_pretrained_model(model, stored, None, settings)


def as_stored(model: PreTrainedModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The inverse: under the names and shapes that the model's own files have."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, tensors)


def mark_as_own_file(generation: Any) -> None:
    """Otherwise transformers would derive this generation config from config.json again when it loads it."""
    generation._from_model_config = False
