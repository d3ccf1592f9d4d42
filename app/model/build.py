"""The stages of building a model that need no ranks. app/training/build.py runs them in order.

A model is built on the meta device wherever it can be. Each stage changes its shape and, beside that, the lazy stream
of weights that will fill it, so that no tensor is read until the model has its place on the devices.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from app.config import ModelConfig
from app.config.resolved import ModelSpec
from app.model.freezing import freeze
from app.model.loading import empty_model, generation_config, load_config, load_model
from app.model.lora import add_adapter, initial_adapter, token_rows
from app.model.nf4 import as_nf4, convert_to_nf4
from app.model.saved_adapter import SavedAdapter
from app.model.stored import quantization, weight_files
from app.model.traits import Architecture, ModelTraits
from app.model.vocabulary import NewTokens
from app.model.weights import ALL_EXPERTS, ExpertShare, Weights, read_weights


class PendingModel(NamedTuple):
    model: PreTrainedModel
    weights: Weights = ()
    """Those that the model does not hold yet."""


def base_model(spec: ModelSpec, tokens: NewTokens, sharded: bool, share: ExpertShare = ALL_EXPERTS) -> PendingModel:
    """On the meta device, unless one rank will hold all of it in fp32 anyway or it cannot be read in parts."""
    base, config = spec.base, load_config(spec.base)
    # Read in parts, a wrapper's towers are never loaded. Only that reader dequantizes.
    quantized = quantization(base) is not None
    in_parts = sharded or spec.freezes_weights or quantized or Architecture(config).is_wrapper
    files = weight_files(base) if in_parts else []
    if quantized or (files and not why_loaded_whole(base, config, files)):
        model = empty_model(base, config)
        model.generation_config = generation_config(base) or model.generation_config
        return PendingModel(model, read_weights(base, config, files, share))
    model = load_model(base, config)
    if base.quantize is not None:
        return PendingModel(model, list(model.state_dict().items()))
    # The later stages take the rows of new and of trained tokens from the stream.
    tables = ModelTraits(model).token_tables if tokens.added or spec.lora else set()
    return PendingModel(model, [(name, tensor) for name, tensor in model.state_dict().items() if name in tables])


def with_new_tokens(pending: PendingModel, tokens: NewTokens) -> PendingModel:
    model, traits = pending.model, ModelTraits(pending.model)
    tables, embeddings = traits.token_tables, len(traits.embeddings.weight)
    if tokens.size(embeddings) > embeddings:
        model.resize_token_embeddings(tokens.size(embeddings), mean_resizing=False)
    return PendingModel(model, ((name, tokens.grown(t) if name in tables else t) for name, t in pending.weights))


def with_adapter(pending: PendingModel, spec: ModelSpec, tokens: NewTokens) -> PendingModel:
    model = pending.model
    if spec.lora is None:
        return pending
    saved = None if spec.lora.start_from is None else SavedAdapter(spec.lora.start_from, model)
    add_adapter(model, spec.lora, tokens.trained_beside(spec.lora), saved)
    factors = initial_adapter(model, spec.seed) if saved is None else saved.weights(model)

    def with_trained_rows() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in pending.weights:
            yield name, tensor
            if rows := token_rows(model, name):
                yield rows.parameter, (tensor if saved is None else saved.with_trained_rows(name, tensor))[rows.tokens]

    return PendingModel(model, itertools.chain(with_trained_rows(), factors))


def with_frozen_weights(pending: PendingModel, spec: ModelSpec, device: torch.device) -> PendingModel:
    """What does not train needs no fp32 master, and may be quantized. That is done on the `device`."""
    model, weights = pending
    if spec.frozen:
        model.requires_grad_(False)
    elif spec.base.freeze:
        freeze(model, spec.base.freeze)
    if spec.bf16 and spec.freezes_weights:
        for parameter in model.parameters():
            if parameter.dtype is torch.float32 and not parameter.requires_grad:
                parameter.data = parameter.data.bfloat16()
    if spec.base.quantize is not None:
        convert_to_nf4(model)
        weights = as_nf4(model, weights, device)
    return PendingModel(model, weights)


def shaped(pending: PendingModel, spec: ModelSpec, tokens: NewTokens, device: torch.device) -> PendingModel:
    """From the base model to the one that trains."""
    pending = with_new_tokens(pending, tokens)
    pending = with_adapter(pending, spec, tokens)
    return with_frozen_weights(pending, spec, device)


def model_shape(spec: ModelSpec, tokens: NewTokens, config: PreTrainedConfig | None = None) -> PreTrainedModel:
    """The model that would be trained, on the meta device. No weights are read."""
    empty = PendingModel(empty_model(spec.base, config or load_config(spec.base)))
    return shaped(empty, spec, tokens, torch.device("meta")).model


def why_loaded_whole(base: ModelConfig, config: PreTrainedConfig, files: list[Path]) -> str | None:
    """What keeps the weights from being read a layer at a time, if anything does."""
    reasons = {
        "its weights are initialised at random": base.random_init,
        "its weights are not in safetensors files": not files or files[0].suffix != ".safetensors",
        "it uses custom code": not type(config).__module__.startswith("transformers."),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)
