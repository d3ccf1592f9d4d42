"""This module gives an export the run's tensors, from the model on its ranks or from a checkpoint.

Base tensors have the names that they have without an adapter. Each is fetched on demand, whole and to the host.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from app.checkpoint.state import CheckpointReader, in_text_model
from app.model.adapters.lora import plain_tensors
from app.model.weights.reading import gathered


class ModelValues(Mapping[str, Tensor]):
    needs_all_ranks = False
    """If this is true, every rank must ask for the same tensors in the same order."""
    is_held_whole = False
    """This is true if the process has room for the whole model in fp32."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self._tensors = model, plain_tensors(model)

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


class LiveValues(ModelValues):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        self.needs_all_ranks = any(isinstance(tensor, DTensor) for tensor in self._tensors.values())
        is_quantized = any(hasattr(module, "nf4_shapes") for module in model.modules())
        self.is_held_whole = not (self.needs_all_ranks or is_quantized)

    def __getitem__(self, name: str) -> Tensor:
        return gathered(self._tensors[name]).cpu()


class SavedValues(ModelValues):
    """A checkpoint has only the trained tensors and the buffers. The model may be on the meta device."""

    def __init__(self, model: PreTrainedModel, folder: Path) -> None:
        super().__init__(model)
        self._reader = CheckpointReader(folder)
        saved = self._reader.names
        keys = {tensor: f"model/{name}" for name, tensor in (*model.named_parameters(), *model.named_buffers())}
        self._keys = {tensor: key for tensor, key in keys.items() if key in saved or in_text_model(key) in saved}
        self._tensors = {name: t for name, t in self._tensors.items() if t in self._keys or t.requires_grad}

    def __getitem__(self, name: str) -> Tensor:
        like = self._tensors[name]
        contents = {self._keys.get(like, f"model/{name}"): torch.empty_like(like, device="cpu", requires_grad=False)}
        self._reader.load_into(contents)
        [tensor] = contents.values()
        return tensor
