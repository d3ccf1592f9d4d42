"""This module gives a model the adapter that a layout describes, and that adapter's first values.

Layers and token rows are peft's own modules. What peft would copy (`modules_to_save`) trains in place instead, so that
the kernels, the chunked head and FSDP see the stock module.
"""

import re
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from app.messages import UserError, first_line
from app.model.adapters.dora import replace_pefts_magnitudes, require_dora_targets
from app.model.adapters.layout import AdapterLayout, LowRank
from app.model.adapters.parameters import add_factors
from app.model.adapters.saved import SavedAdapter
from app.model.kernels.linear import ADAPTER_NAME
from app.model.traits import ModelTraits
from app.model.weights.reading import Weights

_NO_LAYERS = "dummy-target-modules"  # peft's name for an adapter that targets no module


def add_adapter(model: PreTrainedModel, layout: AdapterLayout, dropout: float) -> None:
    """Add the adapter, and freeze all that it does not train."""
    import peft

    traits = ModelTraits(model)
    count = len(traits.embeddings.weight)
    if beyond := [token for tokens in layout.rows.values() for token in tokens if token >= count]:
        raise UserError(
            f"The adapter in {layout.folder} has a row for token {max(beyond)}, and its base has {count} tokens. Add "
            "model.add_tokens with the tokens that it was trained with."
        )
    if layout.dora:
        require_dora_targets(layout, model)
    if layout.untied and any(map(layout.is_whole, traits.table_names)):
        untie(model)
    trained = [parameter for name, parameter in model.named_parameters() if layout.trains(name)]
    settings = peft.LoraConfig(
        **peft_settings(layout, layout.layers), lora_dropout=dropout, target_modules=list(layout.layers) or _NO_LAYERS
    )
    with warnings.catch_warnings():
        # peft sets the first by itself, and the merge looks after the others.
        warnings.filterwarnings("ignore", "fan_in_fan_out|Model has `tie_word_embeddings|`lora_bias=True`")
        try:
            peft.inject_adapter_in_model(settings, model)
        except ValueError as error:
            raise UserError(f"peft refuses the adapter: {first_line(error)} Set lora.targets.") from None
    for module in model.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.cast_input_dtype_enabled = False  # autocast would only cast the copy back
    replace_pefts_magnitudes(model)
    for parameter in trained:
        parameter.requires_grad_(True)
    experts = traits.experts
    for name, size in layout.parameters.items():
        path, _, own = name.rpartition(".")
        add_factors(model.get_submodule(path), own, size.rank, layout.scaling(size), path in experts)
    model.adapter_layout = layout


def peft_settings(layout: AdapterLayout, sizes: dict[str, LowRank]) -> dict[str, object]:
    """Return the settings of peft's `LoraConfig` that decide the arithmetic of these layers or parameters."""
    rank, alpha = layout.usual
    return {
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {re.escape(name): own.rank for name, own in sizes.items() if own.rank != rank},
        "alpha_pattern": {re.escape(name): own.alpha for name, own in sizes.items() if own.alpha != alpha},
        "use_rslora": layout.rslora,
        "use_dora": layout.dora,
        "lora_bias": layout.lora_bias,
        "trainable_token_indices": layout.rows or None,
    }


def untie(model: PreTrainedModel) -> None:
    """Give a tied head a weight of its own, which starts as a copy of the embeddings."""
    traits = ModelTraits(model)
    traits.head.weight = nn.Parameter(traits.embeddings.weight.detach().clone())
    pair = {f"{table}.weight" for table in traits.table_names}
    model.all_tied_weights_keys = {a: b for a, b in model.all_tied_weights_keys.items() if {a, b} != pair}


def rows_parameter(table: str) -> str:
    return f"{table}.token_adapter.trainable_tokens_delta.{ADAPTER_NAME}"


def fitted_table(model: PreTrainedModel, name: str, tensor: Tensor, stored: Tensor | None = None) -> Tensor:
    """Return one of the base's tensors with an adapter's `stored` value in its place, and in the model's size.

    A token table is cut or padded with zeros to fit, and keeps the base's rows beyond those that are stored.
    """
    traits = ModelTraits(model)
    path = name.rpartition(".")[0]
    if not traits.is_table(path):
        return tensor if stored is None else stored
    size = traits.table_rows(path)
    if stored is not None:
        tensor = torch.cat([stored.float(), tensor[len(stored) :].float()])
    if len(tensor) < size:
        tensor = torch.cat([tensor, tensor.new_zeros(size - len(tensor), *tensor.shape[1:])])
    return tensor[:size]


def adapted_weights(model: PreTrainedModel, weights: Weights, saved: SavedAdapter | None, seed: int) -> Weights:
    """Return the base's weights as the adapter changes them, and then its factors. A misfit is refused at once."""
    factors = {} if saved is None else dict(_saved_factors(model, saved))

    def stream() -> Iterator[tuple[str, Tensor]]:
        yield from _base_weights(model, weights, saved)
        yield from (pair for pair in _drawn_factors(model, seed) if pair[0] not in factors)
        yield from factors.items()

    return stream()


def _base_weights(model: PreTrainedModel, weights: Weights, saved: SavedAdapter | None) -> Iterator[tuple[str, Tensor]]:
    layout: AdapterLayout = model.adapter_layout
    values = {} if saved is None else saved.values
    pair = [f"{table}.weight" for table in ModelTraits(model).table_names]
    is_tied = layout.untied or ModelTraits(model).is_tied
    left = dict(values)
    for given, base in weights:
        for name in pair if is_tied and given in pair else [given]:  # the base's files may have either half
            left.pop(name, None)
            tensor = fitted_table(model, name, base, values.get(name))
            yield name, tensor
            table, _, kind = name.rpartition(".")
            if table in layout.rows and kind == "weight":
                if saved is not None and table in saved.rows:
                    tokens = torch.tensor(saved.layout.rows[table])
                    tensor = tensor.float().index_copy(0, tokens, saved.rows[table].float())
                yield rows_parameter(table), tensor[layout.rows[table]]
    yield from left.items()  # a model that was loaded whole has only its token tables in the stream


def _saved_factors(model: PreTrainedModel, saved: SavedAdapter) -> Weights:
    parameters = dict(model.named_parameters())
    for name, tensor in saved.factors.items():
        if tensor.shape != parameters[name].shape:
            raise UserError(
                f"The adapter in {saved.layout.folder} has no {name.replace(f'.{ADAPTER_NAME}', '')} of the shape "
                "that its base needs."
            )
    return saved.factors.items()


def _drawn_factors(model: nn.Module, seed: int) -> Iterator[tuple[str, Tensor]]:
    """Draw the factors from peft's distribution, with their own generator, so that they are the same in any layout."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if "lora_A" in name:
            bound = parameter.shape[-1] ** -0.5
            yield name, torch.empty(parameter.shape).uniform_(-bound, bound, generator=generator)
        elif "lora_embedding_B" in name:
            yield name, torch.randn(parameter.shape, generator=generator)
        elif "lora_B" in name or "lora_embedding_A" in name:
            yield name, torch.zeros(parameter.shape)
