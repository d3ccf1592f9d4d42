"""This module gathers and restores a checkpoint's contents, in DCP's format, under names that no layout changes."""

import copy
import pickle
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from app.checkpoint.folder import explained
from app.messages import UserError
from app.migrations import in_text_model
from app.model.traits import ModelTraits
from app.model.weights.reading import local_part
from app.parallel.mesh import Mesh

# One process is how a replicated model is meant to be saved, and how any is loaded.
warnings.filterwarnings("ignore", "torch.distributed is disabled")

_GROUPS = "optimizer_groups"


class TrainState:
    """The keys are `model/NAME`, `optimizer/NAME/FIELD` and `random/RANK/DEVICE`. Frozen weights are not saved."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, mesh: Mesh) -> None:
        """The optimizer must not have taken a step."""
        self._model, self._optimizer, self._mesh = model, optimizer, mesh
        self._configured = copy.deepcopy(self._group_settings())

    def weights(self) -> dict[str, Tensor]:
        return _weights(self._model)

    def contents(self) -> dict[str, Any]:
        """Every rank calls this."""
        contents: dict[str, Any] = self.weights() | self._optimizer_state()
        # Some optimizers keep state, such as a step count, among their groups' settings.
        changed = [
            {key: value for key, value in now.items() if repr(value) != repr(configured.get(key))}
            for now, configured in zip(self._group_settings(), self._configured, strict=True)
        ]
        if any(changed):
            contents[_GROUPS] = pickle.dumps(changed)
        for rank, states in enumerate(self._mesh.all_gather_object(self._generators())):
            contents |= {f"random/{rank}/{device}": state for device, state in states.items()}
        return contents

    def restore(self, folder: Path, seed: int) -> None:
        """Load a checkpoint. `seed` seeds the random generators if the ranks are not the ones that saved it."""
        mesh, optimizer = self._mesh, self._optimizer
        reader = CheckpointReader(folder)
        saved = reader.names
        get_optimizer_state_dict(self._model, optimizer)  # has the optimizer create its state, to load into
        with_state = {name.split("/")[1] for name in saved if name.startswith("optimizer/")}
        for name, parameter in self._trained().items():
            if name not in with_state and in_text_model(name) not in with_state:  # it never had a gradient
                optimizer.state.pop(parameter, None)

        contents: dict[str, Any] = self.weights() | self._optimizer_state()
        if _GROUPS in saved:
            contents[_GROUPS] = b""
        generators = self._generators()
        wanted = {f"random/{rank}/{device}" for rank in range(mesh.size) for device in generators}
        same_ranks = wanted == {name for name in saved if name.startswith("random/")}
        if same_ranks:
            contents |= {f"random/{mesh.rank}/{device}": state for device, state in generators.items()}
        reader.load_into(contents)

        # Tensors were loaded in place. Other values were only replaced in `contents`.
        for name, parameter in self._trained().items():
            state = optimizer.state.get(parameter, {})
            state.update({field: contents[f"optimizer/{name}/{field}"] for field in state})
        if _GROUPS in saved:
            for group, changed in zip(optimizer.param_groups, pickle.loads(contents[_GROUPS]), strict=True):
                group.update(changed)
        torch.manual_seed(seed)
        if same_ranks:
            torch.set_rng_state(generators["cpu"])
            if "cuda" in generators:
                torch.cuda.set_rng_state(generators["cuda"], mesh.device)

    def require_finite(self, contents: dict[str, Any], step: int) -> None:
        """A finite gradient can still overflow a weight or the optimizer's state."""
        buffers = {f"model/{name}" for name, _ in self._model.named_buffers()}  # a buffer may be an infinite bound
        values = (value for name, value in contents.items() if name not in buffers)
        tensors = (value for value in values if isinstance(value, Tensor) and value.is_floating_point())
        local = map(local_part, tensors)
        device = self._mesh.device
        extremes = [bound.to(device, torch.float32) for tensor in local if tensor.numel() for bound in tensor.aminmax()]
        if self._mesh.all_reduce_max(not torch.stack(extremes).isfinite().all()):
            raise UserError(
                f"After step {step} the weights or the optimizer's state are not finite, so they were not saved. "
                "Lower optimizer.lr."
            )

    def _trained(self) -> dict[str, Tensor]:
        return {name: parameter for name, parameter in self._model.named_parameters() if parameter.requires_grad}

    def _optimizer_state(self) -> dict[str, Any]:
        return {
            f"optimizer/{name}/{field}": value
            for name, parameter in self._trained().items()
            for field, value in self._optimizer.state.get(parameter, {}).items()
        }

    def _group_settings(self) -> list[dict[str, Any]]:
        """Return the parameter groups' settings, without the learning rate, which follows the schedule."""
        groups = self._optimizer.param_groups
        return [{key: value for key, value in group.items() if key not in ("params", "lr")} for group in groups]

    def _generators(self) -> dict[str, Tensor]:
        on_gpu = {"cuda": torch.cuda.get_rng_state(self._mesh.device)} if self._mesh.device.type == "cuda" else {}
        return {"cpu": torch.get_rng_state(), **on_gpu}


def load_weights(model: nn.Module, folder: Path) -> None:
    """A run on text alone saved no vision tower. If it is scored on images, the tower stays as it was built."""
    reader = CheckpointReader(folder)
    of_vision = tuple(f"model/{name}." for name in ModelTraits(model).vision_parts)
    reader.load_into({k: v for k, v in _weights(model).items() if k in reader.names or not k.startswith(of_vision)})


def _weights(model: nn.Module) -> dict[str, Tensor]:
    saved = model.state_dict()
    tensors: dict[str, Tensor] = {name: p for name, p in model.named_parameters() if p.requires_grad}
    tensors |= {name: buffer for name, buffer in model.named_buffers() if name in saved}
    return {f"model/{name}": tensor.detach() for name, tensor in tensors.items()}


class CheckpointReader(dcp.FileSystemReader):
    """The metadata is read once, since it describes every shard of every tensor, and an export loads them singly."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._metadata = super().read_metadata()
        self.names = self._metadata.state_dict_metadata.keys()

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._metadata

    def load_into(self, contents: dict[str, Any]) -> None:
        names = {name: name if name in self.names else in_text_model(name) for name in contents}
        wanted = {names[name]: value for name, value in contents.items()}
        with explained(f"load {self.path}"):
            dcp.load(wanted, storage_reader=self, no_dist=True)
        contents.update({name: wanted[names[name]] for name in contents})
