"""LoRA through peft, which is imported only by a run that uses it."""

import re
import warnings
from collections.abc import Iterator, Sequence
from copy import copy
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from app.config import LoraConfig, ModelConfig
from app.messages import UserError
from app.model.weights import gathered

_ADAPTER = "default"
_WRAPPED = re.compile(r"\.(token_adapter\.)?base_layer(?=\.)")


def add_adapter(model: PreTrainedModel, lora: LoraConfig, tokens: Sequence[int], bf16: bool) -> None:
    """Freeze the model, all but the embeddings of `tokens`. Under bf16, frozen weights need no fp32 master."""
    import peft

    assert lora.rank is not None
    names = {module: name for name, module in model.named_modules()}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tables = [embedding] if embedding.weight is head.weight else [embedding, head]
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        lora_dropout=lora.dropout,
        target_modules=_targets(model, lora.targets),
        trainable_token_indices={names[table]: list(tokens) for table in tables} if tokens else None,
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it by itself
        peft.inject_adapter_in_model(settings, model)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(torch.bfloat16 if bf16 and not parameter.requires_grad else torch.float32)
    for module in model.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.cast_input_dtype_enabled = False  # autocast would only cast the copy back


def _targets(model: PreTrainedModel, wanted: Sequence[str] | None) -> str:
    """A pattern of whole names. Given bare ones, peft may take them for a mixture's fused experts."""
    head = model.get_output_embeddings()
    linear = [name for name, m in model.named_modules() if isinstance(m, nn.Linear | Conv1D) and m is not head]
    endings = sorted({name.rpartition(".")[2] for name in linear})
    for target in wanted or ():
        if not any(f".{name}".endswith(f".{target}") for name in linear):
            raise UserError(f"lora.targets: the model has no linear layer {target}. It has {', '.join(endings)}.")
    if wanted is None:
        # Some models read these layers' weights without calling them, which would pass an adapter by.
        chosen = [name for name in linear if not re.search(r"(^|\.)(mamba|mixer|router)\.|\.gate$", name)]
    else:
        chosen = [name for name in linear if any(f".{name}".endswith(f".{target}") for target in wanted)]
    if not chosen:
        raise UserError(f"{type(model).__name__} has no layer that LoRA can adapt. Add lora.rank=null.")
    if wanted is None:
        return "|".join(sorted({re.sub(r"\b\d+\b", r"\\d+", re.escape(name)) for name in chosen}))
    return "|".join(map(re.escape, chosen))


def plain_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The state, with each of the base model's tensors under the name that it has without an adapter."""
    return {_WRAPPED.sub("", name): tensor for name, tensor in model.state_dict(keep_vars=True).items()}


def initial_adapter(model: nn.Module, seed: int) -> Iterator[tuple[str, Tensor]]:
    """peft's own distribution, but drawn apart from all else, so that it is the same in any layout."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if ".lora_A." in name:
            bound = parameter.shape[1] ** -0.5
            yield name, torch.empty(parameter.shape).uniform_(-bound, bound, generator=generator)
        elif ".lora_B." in name:
            yield name, torch.zeros(parameter.shape)


def token_rows(model: nn.Module, name: str) -> tuple[str, list[int]] | None:
    """Where some rows of the base model's tensor `name` are trained: their parameter's name, and which they are."""
    module, _, kind = name.rpartition(".")
    adapter = getattr(model.get_submodule(module), "token_adapter", None)
    if adapter is None or kind != "weight":
        return None
    return f"{module}.token_adapter.trainable_tokens_delta.{_ADAPTER}", adapter.token_indices[_ADAPTER]


def merged(model: nn.Module, tensors: dict[str, Tensor], name: str) -> Tensor:
    """The whole of one of the base model's tensors, with any adapter's change in it. Every rank must ask."""
    whole, (module, _, kind) = gathered(tensors[name]), name.rpartition(".")
    if whole.is_floating_point():
        whole = whole.float()
    layer: Any = model.get_submodule(module)
    if kind == "weight" and hasattr(layer, "lora_A"):
        down, up = (gathered(tensors[f"{module}.lora_{side}.{_ADAPTER}.weight"]) for side in "AB")
        change = up @ down * layer.scaling[_ADAPTER]
        return whole + (change.T if layer.fan_in_fan_out else change)
    if rows := token_rows(model, name):
        return whole.index_copy(0, torch.tensor(rows[1], device=whole.device), gathered(tensors[rows[0]]))
    return whole


def save_adapter(model: PreTrainedModel, base: ModelConfig, folder: Path | None) -> None:
    """In peft's format. Every rank calls this, and one has a `folder`."""
    import peft

    state = {name: gathered(t).cpu() for name, t in model.state_dict(keep_vars=True).items() if t.requires_grad}
    if folder is None:
        return
    saved = peft.get_peft_model_state_dict(model, state, save_embedding_layers=False)
    tensors = {f"base_model.model.{name}": tensor.clone() for name, tensor in saved.items()}
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    settings, place = copy(model.peft_config[_ADAPTER]), Path(base.name_or_path).expanduser()
    settings.base_model_name_or_path = str(place.absolute()) if place.exists() else base.name_or_path
    settings.revision, settings.inference_mode = base.revision, True
    settings.save_pretrained(str(folder))
