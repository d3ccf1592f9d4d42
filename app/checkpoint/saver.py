"""This module writes checkpoints one at a time, in the background if asked to."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Self

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from app.checkpoint.folder import describe, explained, prune
from app.checkpoint.manifest import Checkpoint, Files, Progress, write_manifest
from app.checkpoint.resume import StartState
from app.checkpoint.state import TrainState
from app.config import CheckpointConfig
from app.config.schedule import Interval
from app.files import partial_of, published_folder, sync
from app.messages import warn
from app.parallel.mesh import Mesh


class Saver:
    """Every rank makes the same calls. Rank 0 writes a replicated model, and all ranks write a sharded one."""

    def __init__(self, state: TrainState, start: StartState, config: CheckpointConfig, mesh: Mesh) -> None:
        self._state, self._start, self._config, self._mesh = state, start, config, mesh
        self._every = Interval.of(config.every)
        self._writes = mesh.topology.sharded or mesh.is_main
        self._group = mesh.new_host_group() if mesh.topology.sharded else None
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._saved_step = start.progress.step or None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()  # a checkpoint that is under way is worth having, above all after a failure

    def save_if_due(self, progress: Progress, stops_early: bool = False, ends_epoch: bool = False) -> None:
        """Save if a checkpoint is due, and raise the error of any earlier save that has failed in the background."""
        if self._writing is not None and self._writing.done():
            self.wait()
        step = progress.step
        run = self._start.run
        is_last = stops_early or step == run.steps
        is_milestone = is_last or step == run.stable_steps
        periodic = self._every is not None and (is_milestone or self._every.is_due(step, run.steps, ends_epoch))
        if (periodic and step > 0) or (progress.best_saved is not None and progress.best_saved.step == step):
            self.save(progress, background=self._config.background and not is_last)

    def save(self, progress: Progress, background: bool = False) -> None:
        """In the `background`, training waits only for a copy to host memory."""
        self.wait()
        # The original weights are saved only as the best so far.
        if progress.step == self._saved_step or (progress.step == 0 and progress.best_step is None):
            return
        contents = self._state.contents()
        self._state.require_finite(contents, progress.step)
        self._saved_step = progress.step
        if self._writes and background:
            copies = dcp.FileSystemWriter(self._start.outputs.checkpoints).stage(contents)
            self._writing = self._thread.submit(self._write, copies, progress)
        elif self._writes:
            self._write(contents, progress)

    def wait(self) -> None:
        if self._writing is not None:
            writing, self._writing = self._writing, None
            writing.result()

    def _write(self, contents: dict[str, Any], progress: Progress) -> None:
        outputs, main = self._start.outputs, self._mesh.is_main
        folder = outputs.checkpoint(progress.step)
        writing_in = published_folder(folder) if main else nullcontext(partial_of(folder))
        with explained(f"save {folder}"), writing_in as partial:
            # Copying ahead would open a CUDA context on GPU 0, which is every new thread's device.
            writer = dcp.FileSystemWriter(partial, per_thread_copy_ahead=0)
            dcp.save(contents, storage_writer=writer, process_group=self._group, no_dist=self._group is None)
            files = self._all_files(partial)
            if main:
                sync(outputs.metrics)  # the metrics must reach at least as far as the checkpoint
                write_manifest(Checkpoint(partial, self._start.run, progress, files))
        if main:
            try:
                best = None if progress.best_saved is None else progress.best_saved.step
                protected = [step for step in (best, self._start.run.stable_steps) if step is not None]
                prune(outputs.checkpoints, self._config.kept, list(map(outputs.checkpoint, protected)))
            except OSError as error:
                warn(f"Could not remove an old checkpoint, {error.filename}: {error.strerror}.")
        if self._group is not None:
            dist.barrier(self._group)

    def _all_files(self, folder: Path) -> Files:
        """Each rank takes the checksums of the files that it wrote."""
        own = list(folder.glob(f"__{self._mesh.rank}_*"))
        if self._mesh.is_main:
            own.append(folder / ".metadata")
        described = describe(own)
        if self._group is None:
            return described
        ranks = [described] * self._mesh.size
        dist.all_gather_object(ranks, described, group=self._group)
        return {name: facts for rank in ranks for name, facts in rank.items()}
