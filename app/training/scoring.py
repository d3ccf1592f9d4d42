"""`app.evaluate`, as each rank goes through it: one evaluation, with no optimizer."""

from dataclasses import dataclass
from pathlib import Path

from app.checkpoint.fingerprint import RunFingerprint
from app.checkpoint.outputs import Outputs
from app.checkpoint.state import load_weights
from app.parallel.mesh import Mesh
from app.report.findings import Findings
from app.report.metrics import append_metrics
from app.training.build import build_engine
from app.training.checks import check_start
from app.training.evaluation.base import evaluate
from app.training.evaluation.suite import build_evaluators, worst_records, write_records, wrong_answers
from app.training.feed import StopSignal
from app.training.job import Job
from app.training.reference import ObjectiveSetup


@dataclass(frozen=True)
class ScoringPayload:
    job: Job
    outputs: Outputs
    fingerprint: RunFingerprint
    checkpoint: Path | None = None
    """Whose weights are scored, in place of the model's own."""
    step: int = 0


def score(payload: ScoringPayload, mesh: Mesh, stop_signal: StopSignal) -> None:
    job, outputs, data = payload.job, payload.outputs, payload.job.data
    engine = build_engine(job.config, mesh, data.pad_id, job.tokens)
    check_start(engine, data.inspected, data.longest)
    engine.objective.set_up(ObjectiveSetup(engine, job, payload.fingerprint, None, stop_signal))
    if payload.checkpoint is not None:
        load_weights(engine.model, payload.checkpoint)
    evaluation = evaluate(build_evaluators(job, engine, trained_stops=list))
    if mesh.is_main:
        outputs.save_config(engine.as_config())
        write_records(job, evaluation, outputs.records)
        worst, wrong = worst_records(job, evaluation), wrong_answers(job, evaluation)
        Findings(data.warnings(), payload.step, worst, wrong).save(outputs.folder)
        append_metrics(outputs.metrics, {"step": payload.step, **evaluation.metrics})
