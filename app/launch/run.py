"""For a training run, the launcher resolves the config, prepares the job, starts the ranks and waits.

Under another launcher, such as torchrun, this process does the same and then becomes one of the ranks itself.
"""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from app.checkpoint.earlier_start import with_earlier_settings
from app.checkpoint.fingerprint import RunFingerprint
from app.checkpoint.outputs import Outputs
from app.checkpoint.pins import pinned
from app.checkpoint.resume import Finished, StartState, find_start
from app.checkpoint.start_copies import keep_start_copies
from app.config import Config
from app.config.resolved import resolve
from app.launch.cluster import locate
from app.launch.data import with_adapters_tokenizer
from app.launch.job import fingerprint_job, prepare_job
from app.launch.launcher import launch
from app.launch.sweep_jobs import SweepJob, record_job
from app.launch.trackers import require_tracker, tracked
from app.messages import Stopped, UserError, say, silenced
from app.planning.decision import plan_execution, require_room
from app.planning.devices import Device, find_device, find_hardware, planned_hardware
from app.planning.dry_run import dry_run
from app.planning.storage import check_disk
from app.report.metrics import Line, following, read_metrics
from app.report.results import headline
from app.report.run import ReportRefresher
from app.report.spending import Start, StartTimer, spent
from app.training.job import Job, RankPayload
from app.training.rank import be_rank


def run_job(config: Config, sweep: SweepJob | None = None) -> Outputs | None:
    """Train, and return the run's outputs. Return None after a dry run, and in every process but the leading one."""
    if config.train.dry_run:
        job = prepare_job(resolve(with_adapters_tokenizer(config), planned_hardware(config)))
        dry_run(job, find_device(config.train, job.config.topology.ranks_per_node))
        return None
    began = time.monotonic()
    cluster = locate(config.parallel, os.environ)
    if sweep is not None and not cluster.alone:
        raise UserError("A sweep starts its own ranks, on one node. Run one job at a time, without --multirun.")
    if cluster.is_rank:
        os.environ.update(cluster.network_defaults() | dict(os.environ) | cluster.rank_variables())
    outputs = Outputs(Path(config.output_dir).expanduser().absolute())

    with ExitStack() as stack:
        # Where every rank prepares the job, only the first on each node prints.
        with silenced() if cluster.local_rank else nullcontext():
            config, sources = pinned(with_adapters_tokenizer(with_earlier_settings(config)), outputs)
            hardware = find_hardware(cluster.nodes, cluster.local_ranks if cluster.is_rank else None)
            resolved = resolve(config, hardware, sources)
            if cluster.leads:
                require_tracker(config.logger)
                outputs.require_own(config)
                stack.enter_context(outputs.claimed())
            job = prepare_job(resolved)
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
            stack.enter_context(_reporting(job, start, device, began, None if sweep is None else sweep.group))
        payload = RankPayload(job, fingerprint, start)
        if signal := be_rank(payload) if cluster.is_rank else launch(payload, resolved.topology, cluster=cluster):
            raise Stopped(signal)
    if not cluster.leads:
        return None
    _say_results(job, outputs)
    return outputs


def choose_start(
    job: Job, fingerprint: RunFingerprint, outputs: Outputs, device: Device, in_sweep: bool = False
) -> StartState:
    """Choose the checkpoint and the execution for all ranks, in the leading process. A refusal changes no file."""
    run, progress = find_start(job.config, job.data.train, fingerprint, outputs, in_sweep)
    is_tokenizers_own = job.config.data.common.chat_template is None and job.processor is None
    template = None if is_tokenizers_own else job.tokenizer.chat_template
    stop_ids = tuple(job.data.inspected.stop_ids)
    run = replace(run, stop_ids=stop_ids, chat_template=template if isinstance(template, str) else None)
    execution = plan_execution(job, device, run.batches, run.steps)
    check_disk(job, device.type, run.steps)
    return StartState(outputs, run, progress, execution)


def _say_results(job: Job, outputs: Outputs) -> None:
    if evaluations := [line for line in read_metrics(outputs.metrics)[0] if "eval_loss" in line]:
        say("\nOn held-out data:")
        for result in headline(outputs.saved_config(), evaluations):
            say(f"  {result.title}: {result}")
    if job.data.prompt_form is not None:
        say(f"\n{job.data.prompt_form}")
    say("".join(f"\n{title}: {value}" for title, value in spent(outputs.folder).items()))
    say(f"\nThe model is in {outputs.model}, and the report beside it.")


@contextmanager
def _reporting(job: Job, start: StartState, device: Device, began: float, sweep: str | None) -> Iterator[None]:
    """Save and print the resolved config, and follow the run's metrics for its logger, its report and its time."""
    config = job.as_config(start.execution)
    keep_start_copies(config, start.outputs.folder)
    start.outputs.begin(config, start.progress.step)
    say(
        f"Training {config.model.name_or_path} for {start.run.steps} steps: {config.collator.layout}, "
        f"{job.config.topology} on {'GPU' if device.type == 'cuda' else 'CPU'}, "
        f"{config.train.precision}. All settings are in {start.outputs.config}"
    )
    gpus = job.config.topology.world_size if device.type == "cuda" else 0
    timer = StartTimer(start.outputs.folder, Start(start.progress.step, gpus, config.train.price_per_gpu_hour), began)
    refresh_report = ReportRefresher(start.outputs.folder)

    def receive(lines: list[Line], last: bool) -> None:
        timer.update(last)
        refresh_report(lines, last)

    with following(start.outputs.metrics, receive), tracked(config, start, sweep):
        yield
