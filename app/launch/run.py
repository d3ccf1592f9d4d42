"""One run of the command: prepare the job, and start its ranks or, under another launcher, be one of them."""

import io
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

from app.checkpoint.fingerprint import Identity
from app.checkpoint.outputs import Outputs
from app.checkpoint.resume import Plan, plan_run
from app.config import Config
from app.launch.cluster import Place, locate
from app.launch.devices import count_gpus, find_device, fit_to_devices
from app.launch.dry_run import dry_run
from app.launch.job import Job, identify, prepare_job
from app.launch.launcher import launch
from app.launch.trackers import tracked
from app.messages import Stopped, UserError, say
from app.report.metrics import read_metrics, series
from app.report.run import write_report
from app.training.rank import Orders, be_rank


def run_job(config: Config, sweep: str | None = None) -> float | None:
    """Returns the last held-out loss, if there is one."""
    if config.train.dry_run:
        place = Place(config.parallel.machines or 1)
        dry_run(prepare_job(fit_to_devices(config, *count_gpus(), place)), place.machines)
        return None
    place = locate(config.parallel, os.environ)
    if sweep is not None and not place.alone:
        raise UserError("A sweep starts its own ranks, on one machine. Run one job at a time, without --multirun.")
    if place.local_rank is not None:
        os.environ.update(place.rank_variables())
    outputs = Outputs(Path(config.output_dir).expanduser().absolute())

    with ExitStack() as stack:
        with _muted(bool(place.local_rank)):
            config = fit_to_devices(config, *count_gpus(), place)
            if place.leads:
                stack.enter_context(outputs.claimed())
            job = prepare_job(config)
            identity = identify(job)
        plan = stack.enter_context(_leading(job, identity, outputs, place, sweep)) if place.leads else None
        orders = Orders(job, identity, plan)
        if place.local_rank is None:
            ranks = (config.parallel.dp or 1) * config.parallel.cp
            signal = launch(orders, ranks, place=place, parallel=config.parallel)
        else:
            signal = be_rank(orders, place)
        if signal:
            raise Stopped(signal)
    if not place.leads:
        return None
    say(f"\nThe model is in {outputs.model}, and the report beside it.")
    _, losses = series(read_metrics(outputs.metrics)[0], "eval_loss")
    return losses[-1] if losses else None


@contextmanager
def _leading(job: Job, identity: Identity, outputs: Outputs, place: Place, sweep: str | None) -> Iterator[Plan]:
    plan = plan_run(job, identity, outputs, find_device(job.config, place.machines))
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
