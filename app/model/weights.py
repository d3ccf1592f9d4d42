"""Pretrained weights a layer at a time, so that a rank never holds much more than its own shards."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedConfig, PreTrainedModel

from app.compat.dtensor import local_slices
from app.compat.models import load_stored, stored_names
from app.config import ModelConfig
from app.messages import UserError
from app.model.loading import empty_model, require_weights
from app.model.stored import StoredTensors
from app.model.traits import by_layer

Weights = Iterable[tuple[str, Tensor]]


def read_weights(model: ModelConfig, config: PreTrainedConfig, files: Sequence[Path]) -> Iterator[tuple[str, Tensor]]:
    """Under the model's own names."""
    stored, reader = StoredTensors(model, files), empty_model(model, config)
    absent = {name for name, _ in reader.named_parameters(remove_duplicate=False)}
    tied = [{target, source} for target, source in reader.all_tied_weights_keys.items()]
    for names in by_layer(stored_names(reader, stored.names)):
        found = read_layer(reader, stored, names)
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


def read_layer(reader: PreTrainedModel, stored: StoredTensors, names: Sequence[str]) -> dict[str, Tensor]:
    """transformers renames and fuses tensors as it loads them, so they go through an empty model with no others."""
    tensors = {name: stored[name] for name in names}
    types = {tensor.dtype for tensor in tensors.values() if tensor.is_floating_point()}
    dtype = types.pop() if len(types) == 1 else torch.float32
    reader.to("meta", dtype)
    load_stored(reader, tensors, dtype)
    found = {name: tensor for name, tensor in reader.state_dict().items() if not tensor.is_meta}
    reader.to("meta")
    return found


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
