"""One training run, as the launcher sees it: resolve the config, prepare the job, start the ranks and wait.

Under another launcher, such as torchrun, this process does the same and then becomes one of the ranks itself.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from app.checkpoint.fingerprint import RunFingerprint
from app.checkpoint.outputs import Outputs
from app.checkpoint.pins import pinned
from app.checkpoint.resume import Finished, StartState, find_start
from app.config import Config
from app.config.resolved import resolve
from app.config.topology import Hardware
from app.launch.adapters import with_adapters_tokenizer
from app.launch.cluster import ClusterEnv, locate
from app.launch.decision import plan_execution, require_room
from app.launch.devices import Device, find_device, find_hardware, planned_hardware
from app.launch.dry_run import dry_run
from app.launch.fitting import fitted
from app.launch.job import fingerprint_job, prepare_job
from app.launch.launcher import launch
from app.launch.storage import check_disk
from app.launch.sweep_jobs import SweepJob, record_job
from app.launch.trackers import require_tracker, tracked
from app.messages import Stopped, UserError, say, silenced
from app.report.metrics import following, read_metrics
from app.report.results import headline
from app.report.run import ReportRefresher
from app.training.job import Job, RankPayload
from app.training.rank import be_rank


def run_job(config: Config, sweep: SweepJob | None = None) -> Outputs | None:
    """Returns the run's folder. That is None after a dry run, and in every process but the one that leads the run."""
    if config.train.dry_run:
        job = prepare_job(resolve(fitted(with_adapters_tokenizer(config)), planned_hardware(config)))
        dry_run(job, find_device(config.train, job.config.topology.ranks_per_node))
        return None
    cluster = locate(config.parallel, os.environ)
    if sweep is not None and not cluster.alone:
        raise UserError("A sweep starts its own ranks, on one node. Run one job at a time, without --multirun.")
    if cluster.is_rank:
        os.environ.update(cluster.network_defaults() | dict(os.environ) | cluster.rank_variables())
    outputs = Outputs(Path(config.output_dir).expanduser().absolute())

    with ExitStack() as stack:
        # Where every rank prepares the job, only the first on each node prints.
        with silenced() if cluster.local_rank else nullcontext():
            resolved = resolve(config, hardware := _hardware(cluster))  # a mistake here needs no model to be found
            if cluster.leads:
                require_tracker(config.logger)
                outputs.require_own(config)
                stack.enter_context(outputs.claimed())
            resolved = resolve(fitted(with_adapters_tokenizer(config)), hardware)
            job = prepare_job(replace(resolved, data=pinned(resolved.data, outputs)))
            device = find_device(config.train, resolved.topology.ranks_per_node)
            require_room(job, device)
            fingerprint = fingerprint_job(job)
        start = None
        if cluster.leads:
            try:
                start = choose_start(job, fingerprint, outputs, device, in_sweep=sweep is not None)
            except Finished:
                if sweep is None:
                    raise
                say(f"This job is finished already, in {outputs.folder}")
                return outputs
            if sweep is not None:
                record_job(outputs.folder, sweep.settings)
            stack.enter_context(_reporting(job, start, device, None if sweep is None else sweep.group))
        payload = RankPayload(job, fingerprint, start)
        if signal := be_rank(payload) if cluster.is_rank else launch(payload, resolved.topology, cluster=cluster):
            raise Stopped(signal)
    if not cluster.leads:
        return None
    _say_results(config, outputs)
    return outputs


def choose_start(
    job: Job, fingerprint: RunFingerprint, outputs: Outputs, device: Device, in_sweep: bool = False
) -> StartState:
    """What the leading process decides for all ranks. A refusal leaves the folder as it is."""
    run, progress = find_start(job.config, job.data.train, fingerprint, outputs, in_sweep)
    template = None if job.config.data.common.chat_template is None else job.tokenizer.chat_template
    stop_ids = tuple(job.data.inspected.stop_ids)
    run = replace(run, stop_ids=stop_ids, chat_template=template if isinstance(template, str) else None)
    execution = plan_execution(job, device, run.batches, run.steps)
    check_disk(job, device.type, run.steps)
    return StartState(outputs, run, progress, execution)


def _say_results(config: Config, outputs: Outputs) -> None:
    if evaluations := [line for line in read_metrics(outputs.metrics)[0] if "eval_loss" in line]:
        say("\nOn held-out data:")
        for result in headline(config, evaluations):
            say(f"  {result.title}: {result}")
    say(f"\nThe model is in {outputs.model}, and the report beside it.")


def _hardware(cluster: ClusterEnv) -> Hardware:
    return find_hardware(cluster.nodes, cluster.local_ranks if cluster.is_rank else None)


@contextmanager
def _reporting(job: Job, start: StartState, device: Device, sweep: str | None) -> Iterator[None]:
    """Saves and prints the resolved config, and follows the run for its logger and its report."""
    config = job.config.with_execution(start.execution).as_config()
    start.outputs.begin(config, start.progress.step)
    say(
        f"Training {config.model.name_or_path} for {start.run.steps} steps: {config.collator.layout}, "
        f"{job.config.topology} on {'GPU' if device.type == 'cuda' else 'CPU'}, "
        f"{config.train.precision}. All settings are in {start.outputs.config}"
    )
    with following(start.outputs.metrics, ReportRefresher(start.outputs.folder)), tracked(config, start, sweep):
        yield
