"""One run of the command: prepare the job, and start its ranks or, under another launcher, be one of them."""

import io
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

from app.checkpoint.fingerprint import RunFingerprint
from app.checkpoint.outputs import Outputs
from app.checkpoint.resume import StartState, plan_run
from app.config import Config
from app.launch.cluster import ClusterEnv, locate
from app.launch.devices import count_gpus, find_device, fit_to_devices
from app.launch.dry_run import dry_run
from app.launch.job import Job, identify, prepare_job
from app.launch.launcher import launch
from app.launch.trackers import tracked
from app.messages import Stopped, UserError, say
from app.report.metrics import read_metrics, series
from app.report.run import write_report
from app.training.rank import RankPayload, be_rank


def run_job(config: Config, sweep: str | None = None) -> float | None:
    """Returns the last held-out loss, if there is one."""
    if config.train.dry_run:
        cluster = ClusterEnv(config.parallel.machines or 1)
        dry_run(prepare_job(fit_to_devices(config, *count_gpus(), cluster)), cluster.machines)
        return None
    cluster = locate(config.parallel, os.environ)
    if sweep is not None and not cluster.alone:
        raise UserError("A sweep starts its own ranks, on one machine. Run one job at a time, without --multirun.")
    if cluster.local_rank is not None:
        os.environ.update(cluster.rank_variables())
    outputs = Outputs(Path(config.output_dir).expanduser().absolute())

    with ExitStack() as stack:
        with _muted(bool(cluster.local_rank)):
            config = fit_to_devices(config, *count_gpus(), cluster)
            if cluster.leads:
                stack.enter_context(outputs.claimed())
            job = prepare_job(config)
            fingerprint = identify(job)
        plan = stack.enter_context(_leading(job, fingerprint, outputs, cluster, sweep)) if cluster.leads else None
        payload = RankPayload(job, fingerprint, plan)
        if cluster.local_rank is None:
            ranks = (config.parallel.dp or 1) * config.parallel.cp
            signal = launch(payload, ranks, cluster=cluster, parallel=config.parallel)
        else:
            signal = be_rank(payload, cluster)
        if signal:
            raise Stopped(signal)
    if not cluster.leads:
        return None
    say(f"\nThe model is in {outputs.model}, and the report beside it.")
    _, losses = series(read_metrics(outputs.metrics)[0], "eval_loss")
    return losses[-1] if losses else None


@contextmanager
def _leading(
    job: Job, fingerprint: RunFingerprint, outputs: Outputs, cluster: ClusterEnv, sweep: str | None
) -> Iterator[StartState]:
    plan = plan_run(job, fingerprint, outputs, find_device(job.config, cluster.machines))
    config = plan.execution.applied_to(job.config)
    outputs.begin(config, plan.progress.step)
    say(
        f"Training {config.model.name_or_path} for {plan.run.steps} steps: {config.collator.layout}, dp "
        f"{config.parallel.dp} x cp {config.parallel.cp} on {'GPU' if count_gpus()[0] else 'CPU'}, "
        f"{config.train.precision}."
    )
    try:
        with tracked(config, plan, sweep):
            yield plan
    finally:
        write_report(outputs.folder)  # a run that broke off is the one most worth looking at


@contextmanager
def _muted(muted: bool) -> Iterator[None]:
    """Where every rank prepares the job, the first on each machine speaks for them all."""
    with ExitStack() as stack:
        if muted:
            stack.enter_context(redirect_stdout(io.StringIO()))
            stack.enter_context(redirect_stderr(io.StringIO()))
        yield
