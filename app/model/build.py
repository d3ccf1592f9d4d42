"""This module has the stages of building a model that need no ranks. app/training/build.py runs them in order.

A model is built on the meta device wherever it can be. Each stage changes its shape and, beside that, the lazy stream
of weights that will fill it, so that no tensor is read until the model has its place on the devices.
"""

import itertools
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from app.config import ModelConfig
from app.config.resolved import ModelSpec
from app.messages import UserError
from app.model.adapters.dora import with_first_magnitudes
from app.model.adapters.injection import adapted_weights, add_adapter, fitted_table, untie
from app.model.adapters.layout import layout_of, new_layout, with_score_head, with_token_rows, with_vision
from app.model.adapters.saved import SavedAdapter
from app.model.description import ModelDescription
from app.model.freezing import freeze
from app.model.score_head import SCORE_WEIGHT, drawn_head
from app.model.traits import ModelTraits
from app.model.vision.towers import trained_vision
from app.model.vocabulary import NewTokens
from app.model.weights.loading import generation_config
from app.model.weights.quantize_nf4 import as_nf4, convert_to_nf4
from app.model.weights.reading import ExpertShare, Weights, read_weights
from app.model.weights.stored import quantization, weight_files


class PendingModel(NamedTuple):
    model: PreTrainedModel
    weights: Weights = ()
    """These weights are still to be loaded into the model."""


def base_model(
    description: ModelDescription, spec: ModelSpec, tokens: NewTokens, sharded: bool, share: ExpertShare
) -> PendingModel:
    """Build the base on the meta device, unless one rank will hold it all in fp32 or it cannot be read by layer."""
    base, config = description.source, description.config
    # The layer-by-layer reader never loads a wrapper's towers, and is the only one that dequantizes.
    quantized = quantization(base) is not None
    in_parts = sharded or spec.freezes_weights or quantized or description.architecture.is_wrapper
    in_parts = in_parts or bool(description.new_tensors)  # of which transformers' own loader would warn
    files = weight_files(base) if in_parts else []
    if quantized or (files and not why_loaded_whole(base, config, files)):
        model = description.new_model()
        model.generation_config = generation_config(base) or getattr(model, "generation_config", None)
        return PendingModel(model, read_weights(description, files, share))
    model = description.loaded_model()
    if hasattr(model, "peft_config"):
        raise UserError(
            f"transformers adds the adapter in {base.name_or_path} to that folder's own weights. Move the adapter's "
            "files to a folder of their own, and give that as lora.start_from."
        )
    if spec.base.quantize is not None:
        return PendingModel(model, list(model.state_dict().items()))
    # The later stages take the rows of new and of trained tokens from the stream.
    tables = ModelTraits(model).all_tables if tokens.added or spec.lora else []
    return PendingModel(
        model, [(name, t) for name, t in model.state_dict().items() if name.rpartition(".")[0] in tables]
    )


def with_new_head(pending: PendingModel, description: ModelDescription, seed: int) -> PendingModel:
    """Give a new reward model or classifier the first values of its head."""
    model, weights = pending
    if not description.new_tensors:
        return pending
    others = (pair for pair in weights if pair[0] != SCORE_WEIGHT)
    return PendingModel(model, itertools.chain(others, [(SCORE_WEIGHT, drawn_head(model, seed))]))


def with_new_tokens(pending: PendingModel, tokens: NewTokens) -> PendingModel:
    model = pending.model
    if not tokens.added:
        return pending
    traits = ModelTraits(model)
    tables = traits.token_tables
    _resize(model, tokens.size(len(traits.embeddings.weight)))
    grown = ((name, tokens.grown(tensor) if name in tables else tensor) for name, tensor in pending.weights)
    return PendingModel(model, ((name, fitted_table(model, name, tensor)) for name, tensor in grown))


def _resize(model: PreTrainedModel, rows: int) -> None:
    if rows != len(ModelTraits(model).embeddings.weight):
        model.resize_token_embeddings(rows, mean_resizing=False)


def with_adapter(pending: PendingModel, spec: ModelSpec, tokens: NewTokens) -> PendingModel:
    model, lora = pending.model, spec.lora
    if lora is None:
        return pending
    saved = None if lora.start_from is None else SavedAdapter(lora.start_from, model)
    layout = new_layout(model, lora) if saved is None else saved.layout
    layout = with_score_head(with_vision(layout, model, lora, spec.base.train_vision), model)
    if layout.vocabulary is not None:
        _resize(model, tokens.size(layout.vocabulary))
    add_adapter(model, with_token_rows(layout, model, tokens.wanted_beside(lora), tokens.added), lora.dropout or 0.0)
    return PendingModel(model, adapted_weights(model, pending.weights, saved, spec.seed))


def with_frozen_weights(pending: PendingModel, spec: ModelSpec, device: torch.device) -> PendingModel:
    """Freeze what does not train, and drop its fp32 masters. Any quantization is done on the `device`."""
    model, weights = pending
    for name in trained_vision(model, spec.base.train_vision) if spec.lora is None else ():
        model.get_submodule(name).requires_grad_(True)
    if spec.frozen:
        model.requires_grad_(False)
    elif spec.base.freeze:
        freeze(model, spec.base.freeze)
    if spec.bf16 and (spec.freezes_weights or ModelTraits(model).vision_parts):
        for parameter in model.parameters():
            if parameter.dtype is torch.float32 and not parameter.requires_grad:
                parameter.data = parameter.data.bfloat16()
    if spec.base.quantize is not None:
        convert_to_nf4(model)
        weights = as_nf4(model, weights, device)
    return PendingModel(model, weights)


def shaped(pending: PendingModel, spec: ModelSpec, tokens: NewTokens, device: torch.device) -> PendingModel:
    """Turn the base model into the model that trains."""
    pending = with_new_tokens(pending, tokens)
    pending = with_adapter(pending, spec, tokens)
    model, weights = with_frozen_weights(pending, spec, device)
    return PendingModel(model, with_first_magnitudes(model, weights))


def model_shape(description: ModelDescription, spec: ModelSpec, tokens: NewTokens) -> PreTrainedModel:
    """Return the model that would be trained, on the meta device. It is shared, so nothing may change it."""
    if not (tokens.added or spec.freezes_weights or description.reads_images):
        return description.model
    if (key := repr((spec, tokens))) not in description.shapes:
        empty = PendingModel(description.new_model())
        model = shaped(empty, spec, tokens, torch.device("meta")).model
        if (layout := layout_of(model)) is not None and layout.folder is not None and layout.has_towers:
            SavedAdapter(layout.folder, description.with_towers())  # refuses now what the export could not carry
        description.shapes[key] = model
    return description.shapes[key]


def merged_shape(model: PreTrainedModel, description: ModelDescription, tokens: NewTokens) -> PreTrainedModel:
    """Return a meta model with the tensors that `model` has once its adapter is merged. Nothing may change it."""
    layout = layout_of(model)
    if layout is None or not (layout.untied or layout.vocabulary):
        return model_shape(description, ModelSpec(description.given), tokens)
    plain = description.new_model()
    _resize(plain, ModelTraits(model).table_rows(ModelTraits(model).table_names[0]))
    if layout.untied:
        untie(plain)
        plain.config.tie_word_embeddings = False
        plain.config.get_text_config().tie_word_embeddings = False
    return plain


def why_loaded_whole(base: ModelConfig, config: PreTrainedConfig, files: list[Path]) -> str | None:
    """Return the reason that the weights cannot be read a layer at a time, or None if they can."""
    reasons = {
        "its weights are initialised at random": base.random_init,
        "its weights are not in safetensors files": not files or files[0].suffix != ".safetensors",
        "it uses custom code": not type(config).__module__.startswith("transformers."),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)
