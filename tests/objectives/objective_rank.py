"""What a rank does to find an objective's metrics and raw gradients, from the real data and the real reference."""

from contextlib import nullcontext

from app.launch.job import fingerprint_job, prepare_job
from app.model.weights.reading import fill, gathered
from app.training.build import build_engine
from app.training.checks import check_start
from app.training.evaluation.loss import LossEvaluator
from app.training.reference import ObjectiveSetup
from tests.helpers import whole_step
from tests.training.failing_rank import failing
from tests.training.gradient_rank import as_if_large, joined


@as_if_large()
def objective_step(config, weights, fails_in=None, device="cpu"):
    """The base is the reference, and the step is taken at `weights`. The held-out records are the step's own."""
    job = prepare_job(config)
    engine = build_engine(job, joined(config.topology, device), job.data.pad_id)
    check_start(engine, job.data)
    assert not engine.execution.problems
    engine.objective.set_up(ObjectiveSetup(engine, job, fingerprint_job(job), None, int))
    parameters = dict(engine.model.named_parameters())
    fill(parameters, [(name, weights[name]) for name, own in parameters.items() if own.requires_grad])
    with failing(fails_in, engine) if fails_in else nullcontext():
        evaluation = LossEvaluator(engine, job.data.held_out)()
        metrics = whole_step(engine, job.data.train, config.batches)
    gradients = {name: gathered(own.grad).cpu() for name, own in parameters.items() if own.grad is not None}
    return metrics, evaluation, gradients
