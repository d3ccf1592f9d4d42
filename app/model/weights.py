"""Pretrained weights a layer at a time, so that a rank never holds much more than its own shards."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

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
from app.model.traits import ModelTraits, by_layer

Weights = Iterable[tuple[str, Tensor]]


class ExpertShare(NamedTuple):
    """Which of some equal runs of each layer's experts a rank holds."""

    number: int = 0
    shares: int = 1


ALL_EXPERTS = ExpertShare()


def read_weights(
    model: ModelConfig, config: PreTrainedConfig, files: Sequence[Path], share: ExpertShare = ALL_EXPERTS
) -> Iterator[tuple[str, Tensor]]:
    """Under the model's own names. A tensor of experts comes with only those of the `share`, and no other is read."""
    stored, reader = StoredTensors(model, files), empty_model(model, config)
    absent = {name for name, _ in reader.named_parameters(remove_duplicate=False)}
    tied = [{target, source} for target, source in reader.all_tied_weights_keys.items()]
    homes, expert_counts = stored_names(reader, stored.names), _keep_share(reader, share)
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


def _keep_share(reader: PreTrainedModel, share: ExpertShare) -> dict[str, int]:
    """Shrink an empty model's tensors of experts to the share. Returns how many experts each had."""
    counts = {}
    for path, experts in ModelTraits(reader).experts.items() if share.shares > 1 else ():
        for name, whole in list(experts.named_parameters(recurse=False)):
            counts[f"{path}.{name}"] = len(whole)
            experts.register_parameter(name, nn.Parameter(whole[: len(whole) // share.shares]))
    return counts


def as_loaded(reader: PreTrainedModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """transformers renames and fuses tensors as it loads them, so they go through an empty model with no others."""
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
            rows, *others = local_slices(target)
            first = rows.start % len(whole)  # under EP, `whole` may be only this rank's run of experts
            whole, target = whole[first : first + rows.stop - rows.start, *others], target.to_local()
        target.copy_(whole)


def local_part(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def gathered(tensor: Tensor) -> Tensor:
    """The whole of a tensor that may be sharded. Every rank must ask."""
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
