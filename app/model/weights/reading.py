"""This module reads pretrained weights a layer at a time, so that a rank holds little more than its own shards."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from app.compat.distributed import local_slices
from app.compat.models import load_stored, stored_names
from app.model.description import ModelDescription
from app.model.traits import ModelTraits, by_layer
from app.model.weights.loading import require_tied, require_weights
from app.model.weights.stored import StoredTensors

Weights = Iterable[tuple[str, Tensor]]


class ExpertShare(NamedTuple):
    """Each layer's experts are split into `shares` equal runs, and a rank holds run `number`."""

    number: int = 0
    shares: int = 1


ALL_EXPERTS = ExpertShare()


def read_weights(
    description: ModelDescription, files: Sequence[Path], share: ExpertShare = ALL_EXPERTS
) -> Iterator[tuple[str, Tensor]]:
    """Yield the weights under the model's own names. Only the experts of the `share` are read."""
    model = description.source
    stored, reader = StoredTensors(model, files), description.new_model()
    absent = {name for name, _ in reader.named_parameters(remove_duplicate=False)} - {*description.new_tensors}
    tied = list(reader.all_tied_weights_keys.items())
    homes, expert_counts = stored_names(reader, stored.names), _keep_share(reader, share)
    homes = {name: home for name, home in homes.items() if home.target not in description.new_tensors}
    sources = Counter((home.target, home.pattern) for home in homes.values())

    def own_tensors(names: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        for name in names:
            target, pattern, number = homes[name]
            if target not in expert_counts:
                yield name, stored[name]
            elif sources[target, pattern] != expert_counts[target]:  # the files have the experts fused
                yield name, stored.share(name, *share)
            elif number * share.shares // expert_counts[target] == share.number:
                yield name, stored[name]

    for names in by_layer(homes):
        found = as_loaded(reader, dict(own_tensors(names)))
        require_tied(model, tied, found)
        absent -= {*found, *(name for pair in tied if found.keys() & pair for name in pair)}
        yield from found.items()
        del found
    require_weights(model, reader, absent)


def _keep_share(reader: PreTrainedModel, share: ExpertShare) -> dict[str, int]:
    """Shrink a meta model's expert tensors to the share, and return how many experts each had."""
    counts = {}
    for path, experts in ModelTraits(reader).experts.items() if share.shares > 1 else ():
        for name, whole in list(experts.named_parameters(recurse=False)):
            counts[f"{path}.{name}"] = len(whole)
            experts.register_parameter(name, nn.Parameter(whole[: len(whole) // share.shares]))
    return counts


def as_loaded(reader: PreTrainedModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename and fuse stored tensors as transformers does, by loading them alone into a meta model."""
    types = {tensor.dtype for tensor in tensors.values() if tensor.is_floating_point()}
    dtype = types.pop() if len(types) == 1 else torch.float32
    reader.to("meta", dtype)
    load_stored(reader, tensors, dtype)
    found = {name: tensor for name, tensor in reader.state_dict().items() if not tensor.is_meta}
    reader.to("meta")
    return found


def materialize(module: nn.Module, device: torch.device) -> None:
    """Move the module to the device. A meta tensor gets memory there and stays the same object, so ties hold."""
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
            rows, *others = local_slices(target)
            first = rows.start % len(whole)  # under EP, `whole` may be only this rank's run of experts
            whole, target = whole[first : first + rows.stop - rows.start, *others], target.to_local()
        target.copy_(whole)


def local_part(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def gathered(tensor: Tensor) -> Tensor:
    """Return the whole of a tensor that may be sharded. Every rank must call this."""
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
