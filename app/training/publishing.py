"""This module exports a finished run's model, adapter and best model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from app.checkpoint.export import Exporter
from app.checkpoint.manifest import Progress
from app.checkpoint.resume import StartState
from app.checkpoint.state import load_weights
from app.checkpoint.values import LiveValues
from app.files import published_folder
from app.messages import say, warn
from app.report.card import write_card
from app.training.engine import Engine
from app.training.job import Job


def publish(job: Job, start: StartState, engine: Engine, progress: Progress, stop_ids: Sequence[int]) -> None:
    """Every rank calls this. model/ appears last, since it marks the run as finished."""
    lora, mesh = job.config.model.lora, engine.mesh
    outputs = start.outputs
    adapter_only = lora is not None and not lora.merge
    values = LiveValues(engine.model)
    dtype = job.config.export.dtype
    exporter = Exporter(
        values,
        job.model,
        job.config.model.seed,
        job.tokenizer,
        stop_ids,
        job.tokens,
        dtype,
        job.config.data.common.image_options,
    )

    @contextmanager
    def exported(folder: Path, step: int, adapter: bool) -> Iterator[None]:
        """Write the export on entering the context, and rename it into place on leaving."""
        write = exporter.adapter if adapter else exporter.whole
        if not mesh.is_main:
            write(None)
            yield
            return
        with published_folder(folder) as partial:
            write(partial)
            if adapter:
                start.run.fingerprint.record_base(partial)
            adapted = engine.model if adapter else None
            write_card(partial, job.as_config(engine.execution), outputs.folder, step, adapted, job.model)
            yield

    if mesh.is_main and not adapter_only:
        exporter.advise()
    with exported(outputs.model, progress.step, adapter_only):
        if lora is not None and lora.merge:
            with exported(outputs.adapter, progress.step, adapter=True):
                pass
        if (best := progress.best_step) is not None:
            mesh.barrier()  # the main rank gets here only once every checkpoint is written
            load_weights(engine.model, outputs.checkpoint(best))
            with exported(outputs.best_model, best, adapter_only):
                if mesh.is_main:
                    say(f"The model of step {best}, with the best {job.monitor.key}, is in {outputs.best_model}")
                if mesh.is_main and best == 0:
                    warn("No evaluation was better than the one before step 1, so the best model is the untrained one.")
