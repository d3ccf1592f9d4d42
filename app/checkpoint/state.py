"""The tensors of a checkpoint, in `torch.distributed.checkpoint`'s format, under names that no layout changes."""

import warnings
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Self

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from app.atomic import partial_of, published, sync
from app.checkpoint.folder import describe, prune
from app.checkpoint.manifest import Checkpoint, Progress, write_manifest
from app.checkpoint.resume import StartState
from app.config import CheckpointConfig
from app.messages import UserError, warn
from app.parallel.mesh import Mesh
from app.training.failures import disk_error

# One process is how a replicated model is meant to be saved, and how any is loaded.
warnings.filterwarnings("ignore", "torch.distributed is disabled")


class State:
    """`model/NAME`, `optimizer/NAME/FIELD` and `random/RANK/DEVICE`. Frozen weights are the base model's."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, mesh: Mesh) -> None:
        self._model, self._optimizer, self._mesh = model, optimizer, mesh

    def weights(self) -> dict[str, Tensor]:
        saved, buffers = self._model.state_dict(), self._model.named_buffers()
        tensors = self._trained() | {name: buffer for name, buffer in buffers if name in saved}
        return {f"model/{name}": tensor.detach() for name, tensor in tensors.items()}

    def tensors(self) -> dict[str, Tensor]:
        """Every rank calls this."""
        tensors = self.weights()
        for name, parameter in self._trained().items():
            tensors |= {f"optimizer/{name}/{k}": v for k, v in self._optimizer.state.get(parameter, {}).items()}
        for rank, states in enumerate(self._mesh.all_gather_object(self._generators())):
            tensors |= {f"random/{rank}/{device}": state for device, state in states.items()}
        return tensors

    def restore(self, folder: Path, seed: int) -> None:
        """`seed` is for ranks that are not those which saved."""
        mesh, saved = self._mesh, dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
        tensors = self.weights()
        for name, parameter in self._trained().items():
            if f"optimizer/{name}/step" in saved:  # a parameter that never had a gradient has no state
                state = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
                self._optimizer.state[parameter] = state = {"step": torch.zeros((), device=mesh.device), **state}
                tensors |= {f"optimizer/{name}/{key}": value for key, value in state.items()}
        generators = self._generators()
        wanted = {f"random/{rank}/{device}" for rank in range(mesh.size) for device in generators}
        same_ranks = wanted == {name for name in saved if name.startswith("random/")}
        if same_ranks:
            tensors |= {f"random/{mesh.rank}/{device}": state for device, state in generators.items()}
        _load(tensors, folder)
        torch.manual_seed(seed)
        if same_ranks:
            torch.set_rng_state(generators["cpu"])
            if "cuda" in generators:
                torch.cuda.set_rng_state(generators["cuda"], mesh.device)

    def restore_weights(self, folder: Path) -> None:
        _load(self.weights(), folder)

    def require_finite(self, tensors: dict[str, Tensor], step: int) -> None:
        """A finite gradient can still overflow a weight or a moment."""
        local = (t.to_local() if isinstance(t, DTensor) else t for t in tensors.values() if t.is_floating_point())
        extremes = torch.stack([bound.float() for t in local if t.numel() for bound in t.aminmax()])
        if self._mesh.all_reduce_max(not extremes.isfinite().all()):
            raise UserError(
                f"After step {step} the weights or their moments are not finite, so none is saved. Lower optimizer.lr."
            )

    def _trained(self) -> dict[str, Tensor]:
        return {name: parameter for name, parameter in self._model.named_parameters() if parameter.requires_grad}

    def _generators(self) -> dict[str, Tensor]:
        on_gpu = {"cuda": torch.cuda.get_rng_state(self._mesh.device)} if self._mesh.device.type == "cuda" else {}
        return {"cpu": torch.get_rng_state(), **on_gpu}


class Saver:
    """Writes checkpoints, one at a time. Every rank makes the same calls."""

    def __init__(self, state: State, plan: StartState, config: CheckpointConfig, mesh: Mesh, sharded: bool) -> None:
        self._state, self._plan, self._config, self._mesh = state, plan, config, mesh
        self._writes = sharded or mesh.is_main
        # A group of its own, since its collectives run beside the training's.
        self._group = mesh.new_host_group() if sharded else None
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self.saved_step = plan.progress.step

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()  # a checkpoint that is under way is worth having, above all after a failure

    def save(self, progress: Progress, background: bool = False) -> None:
        """In the `background`, training waits only for a copy to host memory."""
        self.wait()
        if progress.step == self.saved_step:
            return
        tensors = self._state.tensors()
        self._state.require_finite(tensors, progress.step)
        self.saved_step = progress.step
        if self._writes and background and self._config.background:
            copies = dcp.FileSystemWriter(self._plan.outputs.checkpoints).stage(tensors)
            self._writing = self._thread.submit(self._write, copies, progress)
        elif self._writes:
            self._write(tensors, progress)

    def wait(self) -> None:
        if self._writing is not None:
            writing, self._writing = self._writing, None
            writing.result()

    def raise_any_failure(self) -> None:
        if self._writing is not None and self._writing.done():
            self.wait()

    def _write(self, tensors: dict[str, Tensor], progress: Progress) -> None:
        plan, main = self._plan, self._mesh.is_main
        folder = plan.checkpoint(progress.step)
        with _explained(f"save {folder}"), published(folder) if main else nullcontext(partial_of(folder)) as partial:
            # Copying ahead would open a CUDA context on GPU 0, which is every new thread's device.
            writer = dcp.FileSystemWriter(partial, per_thread_copy_ahead=0)
            dcp.save(tensors, storage_writer=writer, process_group=self._group, no_dist=self._group is None)
            own = [*partial.glob(f"__{self._mesh.rank}_*"), *[partial / ".metadata"] * main]
            parts = [describe(own)] * (1 if self._group is None else self._mesh.size)
            if self._group is not None:
                dist.all_gather_object(parts, parts[0], group=self._group)
            if main:
                sync(plan.outputs.metrics)  # which must reach at least as far as the checkpoint
                files = {name: facts for part in parts for name, facts in part.items()}
                write_manifest(Checkpoint(partial, plan.run, progress, files))
        if main:
            try:
                prune(folder.parent, self._config.keep, progress.best_step)
            except OSError as error:
                warn(f"Could not remove an old checkpoint, {error.filename}: {error.strerror}.")
        if self._group is not None:
            dist.barrier(self._group)


def _load(tensors: dict[str, Tensor], folder: Path) -> None:
    with _explained(f"load {folder}"):
        dcp.load(tensors, checkpoint_id=folder, no_dist=True)


@contextmanager
def _explained(action: str) -> Iterator[None]:
    """torch wraps each rank's error in a BaseException that holds the rest's tracebacks."""
    try:
        yield
    except (dcp.CheckpointException, OSError) as error:
        causes = [cause for cause, _ in error.failures.values()] if hasattr(error, "failures") else [error]
        reason = next(filter(None, map(disk_error, causes)), None) or " ".join(str(causes[0]).split())
        raise UserError(f"Could not {action}: {reason}. Earlier checkpoints are as they were.") from None
