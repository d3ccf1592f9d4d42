"""Each rank of `app.evaluate` runs this module, which evaluates the model once and builds no optimizer."""

from dataclasses import dataclass
from pathlib import Path

from app.checkpoint.fingerprint import Digest, RunFingerprint
from app.checkpoint.outputs import Outputs
from app.checkpoint.state import load_weights
from app.parallel.mesh import Mesh
from app.report.metrics import append_metrics
from app.training.build import build_engine
from app.training.checks import check_start
from app.training.evaluation.base import evaluate
from app.training.evaluation.suite import build_evaluators, findings_of, write_records
from app.training.feed import StopSignal
from app.training.job import Job
from app.training.reference import ObjectiveSetup


@dataclass(frozen=True)
class ScoringPayload:
    job: Job
    outputs: Outputs
    fingerprint: RunFingerprint
    checkpoint: Path | None = None
    """If a checkpoint is given, its weights are scored in place of the model's own."""
    step: int = 0


def score(payload: ScoringPayload, mesh: Mesh, stop_signal: StopSignal) -> None:
    job, outputs, data = payload.job, payload.outputs, payload.job.data
    engine = build_engine(job, mesh, data.pad_id)
    check_start(engine, data)
    engine.objective.set_up(ObjectiveSetup(engine, job, payload.fingerprint, None, stop_signal))
    if payload.checkpoint is not None:
        load_weights(engine.model, payload.checkpoint)
    evaluation = evaluate(build_evaluators(job, engine, trained_stops=list))
    if mesh.is_main:
        outputs.save_config(job.as_config(engine.execution))
        write_records(job, evaluation, outputs.records)
        vocabulary = payload.fingerprint.model[Digest.vocabulary]
        findings_of(job, evaluation, payload.step, vocabulary).save(outputs.folder)
        append_metrics(outputs.metrics, {"step": payload.step, **evaluation.metrics})
