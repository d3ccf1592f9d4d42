"""The model that a run trains: the pretrained one, with its new tokens and its adapter."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from app.config import Config, ModelConfig, Precision
from app.model.loading import empty_model, generation_config, load_config, load_model
from app.model.lora import add_adapter, initial_adapter, token_rows
from app.model.vocabulary import NewTokens
from app.model.weights import Weights, read_weights, weight_files


def build_model(config: Config, tokens: NewTokens, sharded: bool) -> tuple[PreTrainedModel, Weights]:
    """The model, which may be on the meta device, and the weights to `fill` it with once it has its memory."""
    settings, base = config.model, load_config(config.model)
    files = weight_files(settings) if sharded or config.lora.rank else []
    weights: Weights
    if files and not why_whole(settings, base, files):
        model, weights = empty_model(settings, base), read_weights(settings, base, files)
        model.generation_config = generation_config(settings) or model.generation_config
    else:
        model = load_model(settings, base)
        changing = _tables(model) if tokens.added or config.lora.rank else set()
        weights = [(name, tensor) for name, tensor in model.state_dict().items() if name in changing]
    tables = _tables(model)
    adapt(model, config, tokens)

    def changed() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            tensor = tokens.grown(tensor) if name in tables else tensor
            yield name, tensor
            if rows := token_rows(model, name):
                yield rows[0], tensor[rows[1]]

    return model, itertools.chain(changed(), initial_adapter(model, config.train.seed))


def adapt(model: PreTrainedModel, config: Config, tokens: NewTokens) -> None:
    """Change the model's shape. Its new tensors have no values yet."""
    embeddings = len(model.get_input_embeddings().weight)
    if tokens.size(embeddings) > embeddings:
        model.resize_token_embeddings(tokens.size(embeddings), mean_resizing=False)
    if config.lora.rank is not None:
        add_adapter(model, config.lora, trained_tokens(config, tokens), config.train.precision is Precision.bf16)


def trained_tokens(config: Config, tokens: NewTokens) -> tuple[int, ...]:
    """Those whose embeddings train beside an adapter. Frozen, a base model's would never let it learn to stop."""
    wanted = tokens.untrained if config.lora.train_tokens is None else config.lora.train_tokens
    return tokens.template if config.lora.rank and wanted else ()


def why_whole(model: ModelConfig, config: PreTrainedConfig, files: list[Path]) -> str | None:
    """What keeps the weights from being read a layer at a time, if anything does."""
    reasons = {
        "its weights are drawn at random": model.random_init,
        "its weights are not in safetensors files": not files or files[0].suffix != ".safetensors",
        "its weights are quantized": getattr(config, "quantization_config", None) is not None,
        "it brings code of its own": not type(config).__module__.startswith("transformers."),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def _tables(model: PreTrainedModel) -> set[str]:
    """The names of the tensors that have a row for each token."""
    modules = (model.get_input_embeddings(), model.get_output_embeddings())
    return {
        f"{path}.{name}"
        for path, module in model.named_modules()
        if module in modules
        for name, _ in module.named_parameters()
    }
