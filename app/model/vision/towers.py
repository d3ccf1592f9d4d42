"""This module strips from an image-text or audio model the towers that a run does not need, and names the rest."""

import re
from typing import Any

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from app.config import TrainVision
from app.messages import UserError
from app.model.traits import Architecture, ModelTraits

_WRAPPERS = ("AutoModelForImageTextToText", "AutoModelForMultimodalLM", "AutoModelForSeq2SeqLM")
_MAPPINGS = ("IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM", "SEQ_TO_SEQ_CAUSAL_LM")
_OF_SOUND = re.compile("audio|speech|talker|2wav")


def auto_class(config: PreTrainedConfig) -> Any:
    """Return the Auto class that builds the vendor's own model, or None if the config has no known language model.

    For some wrappers, AutoModelForCausalLM would build only the text model, under other tensor names.
    """
    if Architecture(config).is_scorer:
        return transformers.AutoModelForSequenceClassification
    named = config.architectures or ()
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    is_remote = not type(config).__module__.startswith("transformers.")
    if is_remote or getattr(causal, "__name__", None) in named:
        return transformers.AutoModelForCausalLM
    if (causal is None or Architecture(config).is_wrapper) and not config.is_encoder_decoder:
        for auto, mapping in zip(_WRAPPERS, _MAPPINGS, strict=True):
            if type(config) in getattr(transformers, f"MODEL_FOR_{mapping}_MAPPING", ()):
                return getattr(transformers, auto)
    return None if causal is None else transformers.AutoModelForCausalLM


class Absent(nn.Module):
    """This placeholder replaces a tower that was removed."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.register_buffer("_nothing", torch.empty(0), persistent=False)

    @property
    def device(self) -> torch.device:
        """Some wrappers move their inputs to a tower's device, even if the inputs are plain text."""
        return self.get_buffer("_nothing").device

    def forward(self, *_: Any, **__: Any) -> None:
        raise UserError(f"This model runs its `{self.name}` even on plain text, so Spanloom cannot train it alone.")


def without_towers(model: PreTrainedModel, keep_vision: bool = False) -> PreTrainedModel:
    """Remove the encoders and projectors of other media. The export takes them from the base's files.

    With `keep_vision`, those for images stay, frozen.
    """
    if not Architecture(model.config).is_wrapper:
        return model
    traits = ModelTraits(model)
    kept = {traits.backbone, traits.head}
    vision_parts: list[str] = []

    def strip(parent: nn.Module, prefix: str) -> None:
        for parameter in parent.parameters(recurse=False):
            parameter.requires_grad_(False)
        for name, child in list(parent.named_children()):
            if child in kept or not child.state_dict():
                continue
            if kept.intersection(child.modules()):
                strip(child, f"{prefix}{name}.")
            elif _embeds_tokens(child):
                child.requires_grad_(False)
            elif keep_vision and not _OF_SOUND.search(name):
                child.requires_grad_(False)
                vision_parts.append(prefix + name)
            else:
                setattr(parent, name, Absent(prefix + name))

    strip(model, "")
    model.vision_parts = tuple(vision_parts)
    present = model.state_dict().keys()
    model.all_tied_weights_keys = {a: b for a, b in model.all_tied_weights_keys.items() if {a, b} <= present}
    return model


def trained_vision(model: PreTrainedModel, train_vision: TrainVision) -> list[str]:
    """Return the names of the vision modules that `model.train_vision` trains."""
    traits = ModelTraits(model)
    if train_vision is TrainVision.projector and traits.vision_parts and not traits.projectors:
        raise UserError(f"{type(model).__name__} has no projector apart from its tower. Add model.train_vision=all.")
    choices = {TrainVision.none: [], TrainVision.projector: traits.projectors, TrainVision.all: traits.vision_parts}
    return list(choices[train_vision])


def _embeds_tokens(module: nn.Module) -> bool:
    """Some wrappers have a small table for their media tokens, which they consult for every token."""
    return not isinstance(module, PreTrainedModel) and any(isinstance(c, nn.Embedding) for c in module.children())
