"""LoRA through peft, which is imported only by a run that uses it."""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from app.compat.models import surviving_names
from app.config import LoraConfig, ModelConfig
from app.messages import UserError, first_line
from app.model.experts.adapter import adapted_projections, add_expert_adapters, expert_delta, to_peft
from app.model.kernels.linear import ADAPTER_NAME
from app.model.loading import empty_model, load_config
from app.model.saved_adapter import SavedAdapter
from app.model.stored import save_tensors
from app.model.traits import ModelTraits

_PREFIX = "base_model.model."
_OF_SAVED = ("use_rslora", "rank_pattern", "alpha_pattern")
_WRAPPED = re.compile(r"\.(token_adapter\.)?base_layer(?=\.)")


class TokenRows(NamedTuple):
    """Some rows of a frozen table that are trained."""

    parameter: str
    tokens: list[int]


def add_adapter(
    model: PreTrainedModel, lora: LoraConfig, tokens: Sequence[int], saved: SavedAdapter | None = None
) -> None:
    """Freezes the model, all but the embeddings of `tokens`. It takes its layers and their ranks from a `saved` one."""
    import peft

    names, traits = {module: name for name, module in model.named_modules()}, ModelTraits(model)
    tied = traits.embeddings.weight is getattr(traits.head, "weight", None)
    tables = [traits.embeddings] if tied else [traits.embeddings, traits.head]
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=_targets(model, lora.targets) if saved is None else saved.layers,
        trainable_token_indices={names[table]: list(tokens) for table in tables} if tokens else None,
        **{key: saved.settings[key] for key in _OF_SAVED if saved is not None and saved.settings.get(key)},
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it by itself
        try:
            peft.inject_adapter_in_model(settings, model)
        except ValueError as error:
            raise UserError(f"peft refuses the adapter: {first_line(error)} Set lora.targets.") from None
    for module in model.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.cast_input_dtype_enabled = False  # autocast would only cast the copy back
    if lora.experts:
        assert lora.rank is not None and lora.alpha is not None
        if not traits.experts:
            raise UserError(f"{type(model).__name__} has no fused experts that can be adapted. Add lora.experts=false.")
        add_expert_adapters(model, lora.rank, lora.alpha / lora.rank ** (0.5 if settings.use_rslora else 1))


def _targets(model: PreTrainedModel, wanted: Sequence[str] | None) -> list[str]:
    """Whole names. Given a pattern or a bare name, peft may take it for an MoE's fused experts."""
    traits = ModelTraits(model)
    if wanted is None:
        if not (adaptable := _loadable(model, traits.adaptable_layers)):
            raise UserError(f"{type(model).__name__} has no layer that LoRA can adapt. Add lora.rank=null.")
        return adaptable

    linear = traits.linear_layers
    for target in wanted:
        if not any(_ends_with(name, target) for name in linear):
            endings = sorted({name.rpartition(".")[2] for name in linear})
            raise UserError(f"lora.targets: the model has no linear layer {target}. It has {', '.join(endings)}.")
    chosen = [name for name in linear if any(_ends_with(name, target) for target in wanted)]
    if other := next((name for name in chosen if not traits.can_adapt(name)), None):
        raise UserError(f"lora.targets: {other} is not a plain linear layer, so it cannot take an adapter.")
    if other := min({*chosen} - {*_loadable(model, chosen)}, default=None):
        raise UserError(f"lora.targets: peft could not load an adapter for {other}, since it renames that layer.")
    return chosen


def _loadable(model: PreTrainedModel, layers: Sequence[str]) -> list[str]:
    saved = {f"{layer}.lora_A.weight": layer for layer in layers}
    return [saved[name] for name in surviving_names(model, saved)]


def _ends_with(name: str, target: str) -> bool:
    return f".{name}".endswith(f".{target}")


def _listed_targets(model: PreTrainedModel, whole: PreTrainedModel) -> list[str]:
    """The last parts of the adapted layers' names, as servers expect, unless those would mean more in the base."""
    adapted = {name for name, module in model.named_modules() if hasattr(module, "lora_A")}
    endings = {name.rpartition(".")[2] for name in adapted}
    names = [name for name, _ in (*whole.named_modules(), *whole.named_parameters())]
    meant = {name for name in names if name.rpartition(".")[2] in endings}
    return sorted(endings if meant == adapted else adapted)


def plain_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The state, with each of the base model's tensors under the name that it has without an adapter."""
    return {_WRAPPED.sub("", name): tensor for name, tensor in model.state_dict(keep_vars=True).items()}


def initial_adapter(model: nn.Module, seed: int) -> Iterator[tuple[str, Tensor]]:
    """peft's own distribution, but drawn apart from all else, so that it is the same in any layout."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if "lora_A" in name:
            bound = parameter.shape[-1] ** -0.5
            yield name, torch.empty(parameter.shape).uniform_(-bound, bound, generator=generator)
        elif "lora_B" in name:
            yield name, torch.zeros(parameter.shape)


def token_rows(model: nn.Module, name: str) -> TokenRows | None:
    """Of the base model's tensor `name`, if it has any."""
    module, _, kind = name.rpartition(".")
    adapter = getattr(model.get_submodule(module), "token_adapter", None)
    if adapter is None or kind != "weight":
        return None
    return TokenRows(
        f"{module}.token_adapter.trainable_tokens_delta.{ADAPTER_NAME}", adapter.token_indices[ADAPTER_NAME]
    )


def adapter_tensors(model: nn.Module, name: str) -> list[str]:
    """The names of what an adapter has for one of the base model's tensors: two factors, trained rows, or nothing."""
    module, _, kind = name.rpartition(".")
    layer = model.get_submodule(module)
    if kind == "weight" and hasattr(layer, "lora_A"):
        return [f"{module}.lora_{factor}.{ADAPTER_NAME}.weight" for factor in "AB"]
    if hasattr(layer, f"{kind}_lora_A"):
        return [f"{name}_lora_{factor}" for factor in "AB"]
    return [rows.parameter] if (rows := token_rows(model, name)) else []


def merged(model: nn.Module, name: str, weight: Tensor, parts: Sequence[Tensor]) -> Tensor:
    """One of the base model's tensors with the values of its `adapter_tensors` in it, in fp32.

    peft's own `merge` would change the model, and in its frozen weights' type.
    """
    weight = weight.float() if weight.is_floating_point() else weight
    if not parts:
        return weight
    if rows := token_rows(model, name):
        return weight.index_copy(0, torch.tensor(rows.tokens), parts[0])
    layer: Any = model.get_submodule(name.rpartition(".")[0])
    a, b = parts
    if weight.ndim == 3:
        return expert_delta(layer, a, b).add_(weight)
    delta = b @ a * layer.scaling[ADAPTER_NAME]
    return weight + (delta.T if layer.fan_in_fan_out else delta)


def save_adapter(model: PreTrainedModel, values: Mapping[str, Tensor], base: ModelConfig, folder: Path | None) -> None:
    """In peft's format. Every rank calls this, and one has a `folder`."""
    import peft

    state = {name: values[name] for name, t in model.state_dict(keep_vars=True).items() if t.requires_grad}
    if folder is None:
        return
    projections = list(adapted_projections(model))
    of_experts = {theirs: to_peft(ours, state.pop(ours)) for p in projections for ours, theirs in p.names.items()}
    saved = peft.get_peft_model_state_dict(model, state, save_embedding_layers=False) | of_experts
    names = surviving_names(model, saved)
    tensors = {_PREFIX + names.get(name, name): tensor.contiguous().clone() for name, tensor in saved.items()}
    save_tensors(tensors, folder / "adapter_model.safetensors")
    settings, location = copy(model.peft_config[ADAPTER_NAME]), Path(base.name_or_path).expanduser()
    settings.base_model_name_or_path = str(location.absolute()) if location.exists() else base.name_or_path
    settings.revision, settings.inference_mode = base.revision, True
    settings.target_modules = _listed_targets(model, empty_model(base, load_config(base), towers=True))
    settings.target_parameters = sorted({".".join(p.name.split(".")[-2:]) for p in projections}) or None
    settings.save_pretrained(str(folder))
