"""What a finished run exports, and in which order."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from app.atomic import published
from app.checkpoint.export import Exporter
from app.checkpoint.manifest import Progress
from app.checkpoint.resume import StartState
from app.checkpoint.state import State
from app.launch.job import Job
from app.messages import say
from app.report.card import model_card
from app.report.metrics import read_metrics
from app.training.engine import Engine


def publish(job: Job, plan: StartState, engine: Engine, state: State, progress: Progress) -> None:
    """Every rank calls this. model/ appears last, since it marks the run as finished."""
    lora, outputs, main = job.config.lora, plan.outputs, engine.mesh.is_main
    exporter = Exporter(engine, job.config.model, job.tokenizer, job.data.stop_ids)

    @contextmanager
    def exported(folder: Path, step: int, adapter: bool) -> Iterator[None]:
        """Written on entering, and published on leaving."""
        write = exporter.adapter if adapter else exporter.whole
        if not main:
            write(None)
            yield
            return
        with published(folder) as partial:
            write(partial)
            if lines := [line for line in read_metrics(outputs.metrics)[0] if line["step"] <= step]:
                (partial / "README.md").write_text(model_card(job.config, lines, adapter), encoding="utf-8")
            yield

    with exported(outputs.model, progress.step, adapter=not lora.merge):
        if lora.rank and lora.merge:
            with exported(outputs.adapter, progress.step, adapter=True):
                pass
        if (best := progress.best_step) is not None:
            engine.mesh.barrier()  # the main rank gets here only once every checkpoint is published
            state.restore_weights(plan.checkpoint(best))
            with exported(outputs.best_model, best, adapter=not lora.merge):
                if main:
                    say(f"The model of step {best}, with the best held-out loss, is in {outputs.best_model}")
