"""This module merges a model's LoRA adapter into its base's tensors, or saves the adapter in peft's format."""

import functools
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from app.compat.models import stored_names, surviving_names
from app.messages import UserError
from app.model.adapters.dora import MAGNITUDE, magnitude_parameter, rescaled
from app.model.adapters.injection import fitted_table, peft_settings, rows_parameter
from app.model.adapters.layout import AdapterLayout, ends_with, layout_of
from app.model.adapters.parameters import FROZEN_SUFFIX, change, to_peft
from app.model.adapters.saved import PREFIX, SavedAdapter, stored_tensors
from app.model.description import ModelDescription
from app.model.kernels.linear import ADAPTER_NAME
from app.model.traits import ModelTraits
from app.model.weights.stored import save_tensors

_WRAPPED = re.compile(rf"\.(token_adapter\.)?base_layer(?=\.)|{FROZEN_SUFFIX}$")
# On a model with fused experts, peft reads these bare names as the experts' projections and their router.
_OF_EXPERTS = {"gate", "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"}


def plain_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the state dict, with each of the base model's tensors under the name that it has without an adapter."""
    return {_WRAPPED.sub("", name): tensor for name, tensor in model.state_dict(keep_vars=True).items()}


def adapter_tensors(model: PreTrainedModel, name: str) -> list[str]:
    """Return the names of the adapter's tensors for a base tensor: factors, any magnitudes, a bias, rows or none."""
    layout = layout_of(model)
    return [] if layout is None else _parts(layout, model, name)


def _parts(layout: AdapterLayout, model: PreTrainedModel, name: str) -> list[str]:
    path, _, kind = name.rpartition(".")
    if name in layout.parameters:
        return [f"{name}_lora_{factor}" for factor in "AB"]
    if path in layout.layers and kind == "weight":
        is_table = isinstance(_base_layer(model, path), nn.Embedding)
        form = f"{path}.lora_embedding_{{}}.{ADAPTER_NAME}" if is_table else f"{path}.lora_{{}}.{ADAPTER_NAME}.weight"
        return [form.format(factor) for factor in "AB"] + [magnitude_parameter(path)] * layout.dora
    if path in layout.layers and kind == "bias" and layout.lora_bias:
        return [f"{path}.lora_B.{ADAPTER_NAME}.bias"]
    return [rows_parameter(path)] if path in layout.rows and kind == "weight" else []


def _base_layer(model: PreTrainedModel, path: str) -> nn.Module:
    module = model.get_submodule(path)
    return getattr(module, "base_layer", module)


def merged(model: PreTrainedModel, name: str, weight: Tensor, parts: Sequence[Tensor]) -> Tensor:
    """Return one of the base model's tensors in fp32, with the values of its `adapter_tensors` merged in.

    peft's own `merge` would change the model, and would round to the dtype of its frozen weights.
    """
    layout = layout_of(model)
    stored = None
    if layout is not None and layout.folder is not None and name in layout.replaced:
        stored = stored_tensors(layout.folder)[layout.replaced[name]]
    weight = fitted_table(model, name, weight, stored)
    weight = weight.float() if weight.is_floating_point() else weight
    return weight if layout is None or not parts else _with_parts(layout, model, name, weight, parts)


def _with_parts(
    layout: AdapterLayout, model: PreTrainedModel, name: str, weight: Tensor, parts: Sequence[Tensor]
) -> Tensor:
    path, _, kind = name.rpartition(".")
    module = _base_layer(model, path)
    parts = [part.float() for part in parts]
    if name in layout.parameters:
        return change(module, parts[0], parts[1], layout.scaling(layout.parameters[name])).add_(weight)
    if path in layout.rows:
        return weight.index_copy(0, torch.tensor(layout.rows[path]), parts[0])
    scaling = layout.scaling(layout.layers[path])
    if kind == "bias":
        return weight + parts[0] * scaling
    require_mergeable(layout, model, [path])
    delta = parts[1] @ parts[0] * scaling
    weight = weight + (delta.T if isinstance(module, Conv1D | nn.Embedding) else delta)
    return rescaled(module, weight, parts[2]) if layout.dora else weight


def require_mergeable(layout: AdapterLayout, model: PreTrainedModel, layers: Iterable[str]) -> None:
    for path in layers if layout.lora_bias else ():
        if _base_layer(model, path).bias is None:
            raise UserError(
                f"The adapter has lora_bias=True, and {path} has no bias to merge that into. Add lora.merge=false."
            )


def tower_merger(
    model: PreTrainedModel, description: ModelDescription, stored: Collection[str]
) -> dict[str, Callable[[Tensor], Tensor]]:
    """Map the `stored` name of each tower's tensor that a continued adapter changes to a function that merges it."""
    if (towers := _Towers.of(model, description)) is None:
        return {}
    homes = stored_names(towers.whole, stored).items()
    return {name: functools.partial(towers.merged, home.target) for name, home in homes if home.target in towers.names}


class _Towers:
    """This is the part of a continued adapter that lies on a wrapper's towers. It is carried along, and not trained."""

    def __init__(self, model: PreTrainedModel, whole: PreTrainedModel, saved: SavedAdapter) -> None:
        self.whole = whole
        self.saved = saved
        outside = whole.state_dict().keys() - plain_tensors(model).keys()
        self.names = {name for name in outside if name in saved.values or _parts(saved.layout, whole, name)}

    @classmethod
    def of(cls, model: PreTrainedModel, description: ModelDescription) -> "_Towers | None":
        layout = layout_of(model)
        if layout is None or layout.folder is None or not layout.has_towers:
            return None
        whole = description.with_towers()
        return cls(model, whole, SavedAdapter(layout.folder, whole))

    def merged(self, name: str, weight: Tensor) -> Tensor:
        weight = self.saved.values.get(name, weight).float()
        parts = [self.saved.factors[part] for part in _parts(self.saved.layout, self.whole, name)]
        return _with_parts(self.saved.layout, self.whole, name, weight, parts) if parts else weight

    def joined(self, layout: AdapterLayout, tensors: dict[str, Tensor]) -> tuple[AdapterLayout, dict[str, Tensor]]:
        """Return the trained adapter's layout and tensors, together with those of the towers."""
        saved = self.saved
        factors = {part: saved.factors[part] for name in self.names for part in _parts(saved.layout, self.whole, name)}
        values = {name: value for name, value in saved.values.items() if name in self.names}
        layout = replace(
            layout,
            layers=saved.layout.layers,
            parameters=saved.layout.parameters,
            whole_modules=saved.layout.whole_modules,
        )
        return layout, tensors | factors | values


def save_adapter(
    model: PreTrainedModel, values: Mapping[str, Tensor], description: ModelDescription, folder: Path | None
) -> None:
    """Save the adapter in peft's format. Every rank calls this, and only one has a `folder`."""
    layout: AdapterLayout = model.adapter_layout
    own = [name for name, tensor in plain_tensors(model).items() if tensor.requires_grad or layout.is_whole(name)]
    rows = {rows_parameter(table) for table in layout.rows}  # a tied head has the same parameter under its own name
    tensors = {name: values[name] for name in own if name in rows or ".token_adapter." not in name}
    if folder is None:
        return
    if layout.folder is not None and layout.replaced:
        stored = stored_tensors(layout.folder)
        tensors |= {name: fitted_table(model, name, stored[key]) for name, key in layout.replaced.items()}
    whole = description.with_towers()
    if (towers := _Towers.of(model, description)) is not None:
        layout, tensors = towers.joined(layout, tensors)

    for name in (f"{parameter}_lora_{factor}" for parameter in layout.parameters for factor in "AB"):
        tensors[name] = to_peft(name, tensors[name])
    saved = {_name_in_peft(layout, model, name): tensor for name, tensor in tensors.items()}
    names = surviving_names(whole, [name for name in saved if ".lora_" in name])
    saved = {PREFIX + names.get(name, name): tensor.contiguous().clone() for name, tensor in saved.items()}
    save_tensors(saved, folder / "adapter_model.safetensors")
    _save_settings(layout, model, description, whole, folder)


def _name_in_peft(layout: AdapterLayout, model: PreTrainedModel, name: str) -> str:
    """Return the name under which peft stores one of the adapter's tensors, or one of the base's."""
    path, _, kind = name.rpartition(".")
    if path.endswith(f".{MAGNITUDE}.{ADAPTER_NAME}"):
        return path.removesuffix(f".{ADAPTER_NAME}")
    if f".{ADAPTER_NAME}." in f"{name}.":
        return "".join(name.rsplit(f".{ADAPTER_NAME}", 1))
    wrapped = layout.parameters_of(path)  # peft wraps a module once for each of its parameters, the first innermost
    if (parameter := name[: -len("_lora_A")]) in wrapped and "_lora_" in kind:
        return f"{path}{'.base_layer' * wrapped[::-1].index(parameter)}.lora_{name[-1]}.weight"
    if layout.rows and path in ModelTraits(model).all_tables and hasattr(model.get_submodule(path), "token_adapter"):
        return f"{path}.token_adapter.base_layer.{kind}"
    return f"{path}{'.base_layer' * (len(wrapped) + (path in layout.layers))}.{kind}"


def _save_settings(
    layout: AdapterLayout, model: PreTrainedModel, description: ModelDescription, whole: PreTrainedModel, folder: Path
) -> None:
    import peft

    base = description.source
    location = Path(base.name_or_path).expanduser()
    own = model.peft_config[ADAPTER_NAME]
    is_tied_whole = ModelTraits(model).is_tied and layout.is_whole(ModelTraits(model).table_names[1])
    settings = peft.LoraConfig(
        **peft_settings(layout, layout.layers | layout.parameters),
        task_type="SEQ_CLS" if ModelTraits(model).is_scorer else "CAUSAL_LM",
        base_model_name_or_path=str(location.absolute()) if location.exists() else base.name_or_path,
        revision=base.revision,
        inference_mode=True,
        lora_dropout=0.0 if layout.parameters else own.lora_dropout,  # peft refuses dropout beside `target_parameters`
        fan_in_fan_out=own.fan_in_fan_out,
        bias=layout.bias,
        modules_to_save=sorted(layout.whole_modules) or None,
        ensure_weight_tying=is_tied_whole,
        target_parameters=_shortened(layout.parameters, 2, whole) or None,
    )
    is_ambiguous = ModelTraits(model).has_fused_experts and any(
        name.rpartition(".")[2] in _OF_EXPERTS for name in layout.layers
    )
    # peft would turn a list into a set, whose order in the file changes from run to run.
    settings.target_modules = sorted(layout.layers) if is_ambiguous else _shortened(layout.layers, 1, whole)
    settings.save_pretrained(str(folder))


def _shortened(targets: Collection[str], parts: int, whole: PreTrainedModel) -> list[str]:
    """Return the last `parts` of the targets' names, as servers expect, or full names if those would match more."""
    endings = {".".join(name.split(".")[-parts:]) for name in targets}
    names = [name for name, _ in (*whole.named_modules(), *whole.named_parameters())]
    meant = {name for name in names if any(ends_with(name, ending) for ending in endings)}
    return sorted(endings if meant == set(targets) else targets)
