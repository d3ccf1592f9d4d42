"""Pretrained weights a layer at a time, so that a rank never holds much more than its own shards."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedConfig

from app.compat.dtensor import local_slices
from app.compat.models import find_file, load_stored
from app.config import ModelConfig
from app.messages import UserError
from app.model.files import require_intact
from app.model.loading import empty_model, fetching, require_weights, saved_config
from app.model.traits import by_layer

Weights = Iterable[tuple[str, Tensor]]

_USUAL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_HALVES = {"BF16": torch.bfloat16, "F16": torch.float16}


def weight_files(model: ModelConfig) -> list[Path]:
    """Downloaded if need be. Empty for a random initialisation."""
    if model.random_init:
        return []
    with fetching(model.name_or_path, "weights", "model.name_or_path") as location:

        def find(name: str, required: bool = False) -> Path | None:
            found = find_file(location, name, model.revision, required)
            require_intact([Path(found)] if found else [])
            return Path(found) if found else None

        named = saved_config(model).get("transformers_weights")
        for name in [named] if named else _USUAL_FILES:
            if (found := find(name)) is None:
                continue
            if not name.endswith(".index.json"):
                return [found]
            shards = sorted(set(json.loads(found.read_bytes())["weight_map"].values()))
            return [find(shard, required=True) or Path(shard) for shard in shards]
        raise OSError(f"it has no {named or _USUAL_FILES[0]}")


def read_weights(model: ModelConfig, config: PreTrainedConfig, files: Iterable[Path]) -> Iterator[tuple[str, Tensor]]:
    """Under the model's own names. A tensor that needs no conversion maps its file, and is read only where used."""
    with fetching(model.name_or_path, "weights", "model.name_or_path"):
        homes: dict[str, Path] = {}
        types = set()
        for path in files:
            with safe_open(path, "pt") as file:
                names = file.keys()
                homes |= dict.fromkeys(names, path)
                types |= {file.get_slice(name).get_dtype() for name in names}
    dtype = _HALVES.get(types.pop(), torch.float32) if len(types) == 1 else torch.float32

    # transformers renames and fuses tensors as it loads them, so each layer goes through a model with no other.
    reader = empty_model(model, config)
    absent = {name for name, _ in reader.named_parameters(remove_duplicate=False)}
    tied = [{target, source} for target, source in reader.all_tied_weights_keys.items()]
    for names in by_layer(homes):
        reader.to("meta", dtype)
        with ExitStack() as stack:
            opened = {path: stack.enter_context(safe_open(path, "pt")) for path in {homes[name] for name in names}}
            stored = {name: opened[homes[name]].get_slice(name) for name in names}
            load_stored(reader, stored, dtype)
        found = {name: tensor for name, tensor in reader.state_dict().items() if not tensor.is_meta}
        for pair in tied:
            if pair <= set(found) and not torch.equal(*(found[name] for name in pair)):
                raise UserError(
                    f"{model.name_or_path}'s config ties {' to '.join(sorted(pair))}, but they differ "
                    "in its files. Add +model.config.tie_word_embeddings=false."
                )
        absent -= {*found, *(name for pair in tied if pair & set(found) for name in pair)}
        yield from found.items()
        del found
    require_weights(model, absent)


def materialize(module: nn.Module, device: torch.device) -> None:
    """Move to the device. What is on the meta device gets memory there, and stays the same object, so ties hold."""
    for tensor in [*module.parameters(), *module.buffers()]:
        if tensor.is_meta:
            real = torch.zeros_like(tensor, device=device)
            is_parameter = isinstance(tensor, nn.Parameter)
            torch.utils.swap_tensors(tensor, nn.Parameter(real, tensor.requires_grad) if is_parameter else real)
    module.to(device)


@torch.no_grad()
def fill(tensors: Mapping[str, Tensor], weights: Weights) -> None:
    """Copy whole tensors into a model's. A shard takes only its own part."""
    for name, whole in weights:
        target = tensors[name]
        if isinstance(target, DTensor):
            whole, target = whole[local_slices(target)], target.to_local()
        target.copy_(whole)


def gathered(tensor: Tensor) -> Tensor:
    """The whole of a tensor that may be sharded. Every rank must ask."""
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
