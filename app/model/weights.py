"""Pretrained weights a layer at a time, so that a rank never holds much more than its own shards."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import LoadStateDictConfig
from transformers.utils import cached_file

from app.config import ModelConfig
from app.messages import UserError
from app.model.loading import empty_model, fetching, require_weights

Weights = Iterable[tuple[str, Tensor]]

_HALVES = {"BF16": torch.bfloat16, "F16": torch.float16}


def weight_files(model: ModelConfig) -> list[Path]:
    """Downloaded if need be. None for a random initialisation, or under a name that only transformers knows."""
    if model.random_init:
        return []
    with fetching(model.name_or_path, "weights", "model.name_or_path") as place:

        def find(name: str, required: bool = False) -> str | None:
            return cached_file(place, name, revision=model.revision, _raise_exceptions_for_missing_entries=required)

        for name in ("model.safetensors", "pytorch_model.bin"):
            if found := find(name):
                return [Path(found)]
            if index := find(f"{name}.index.json"):
                shards = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
                return [Path(find(shard, required=True) or shard) for shard in shards]
    return []


def by_layer(names: Iterable[str]) -> list[list[str]]:
    """Tensors that transformers may fuse or split, such as a layer's experts, are in one group."""
    groups: dict[str, list[str]] = {}
    for name in names:
        number = re.search(r"(?:^|\.)(\d+)\.", name)
        groups.setdefault(number[1] if number else "", []).append(name)
    return list(groups.values())


def read_weights(model: ModelConfig, config: PreTrainedConfig, files: Iterable[Path]) -> Iterator[tuple[str, Tensor]]:
    """Under the model's own names. A tensor that needs no conversion maps its file, and is read only where used."""
    with fetching(model.name_or_path, "weights", "model.name_or_path"):
        homes: dict[str, Path] = {}
        types = set()
        for path in files:
            with safe_open(path, "pt") as file:
                homes |= dict.fromkeys(names := file.keys(), path)
                types |= {file.get_slice(name).get_dtype() for name in names}
    dtype = _HALVES.get(types.pop(), torch.float32) if len(types) == 1 else torch.float32

    # transformers renames and fuses tensors as it loads them, so each layer goes through a model with no other.
    reader = empty_model(model, config)
    absent = {name for name, _ in reader.named_parameters(remove_duplicate=False)}
    tied = [{target, source} for target, source in reader.all_tied_weights_keys.items()]
    settings = LoadStateDictConfig(dtype=dtype, weight_mapping=get_model_conversion_mapping(reader))
    for names in by_layer(homes):
        reader.to("meta", dtype)
        with ExitStack() as stack:
            opened = {path: stack.enter_context(safe_open(path, "pt")) for path in {homes[name] for name in names}}
            stored = {name: opened[homes[name]].get_slice(name) for name in names}
            reader._load_pretrained_model(reader, stored, None, settings)
        found = {name: tensor for name, tensor in reader.state_dict().items() if not tensor.is_meta}
        for pair in tied:
            if pair <= set(found) and not torch.equal(*(found[name] for name in pair)):
                raise UserError(
                    f"{model.name_or_path}'s config ties {' to '.join(sorted(pair))}, and its files have them "
                    "differ. Add +model.config.tie_word_embeddings=false."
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
    """Copy whole tensors into a model's. A shard takes only its own rows."""
    for name, whole in weights:
        target = tensors[name]
        if isinstance(target, DTensor):
            mesh = target.device_mesh
            rows = -(-len(whole) // mesh.size(mesh.ndim - 1))
            whole, target = whole[mesh.get_local_rank(mesh.ndim - 1) * rows :][:rows], target.to_local()
        target.copy_(whole)


def gathered(tensor: Tensor) -> Tensor:
    """The whole of a tensor that may be sharded. Every rank must ask."""
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
