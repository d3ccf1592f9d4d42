"""This module runs the process of one rank, whether Spanloom's launcher or the user's own has started it."""

import os
import pickle
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch.distributed as dist
from transformers.utils import logging as transformers_logging

from app.background import exit_with_parent
from app.checkpoint.fingerprint import TEMPLATE_DATE, changes
from app.checkpoint.resume import StartState
from app.messages import Stopped, UserError, escape_unencodable
from app.parallel.mesh import Mesh
from app.training.failures import describe_failure
from app.training.feed import StopSignal
from app.training.job import FAILURE_FILE, JOB_FILE, STOP_FILE, STOP_SIGNALS, RankPayload, post
from app.training.loop import Trainer
from app.training.scoring import ScoringPayload, score

# Nodes may differ in these keys, and in the paths of the model and the data.
_OWN_KEYS = {"parallel.machine_rank", "parallel.address"}
_SHARED_GROUPS = (
    *("lora", "collator", "parallel", "objective", "optimizer"),
    *("train", "routes", "checkpoint", "evaluation"),
)

_received: list[int] = []


def run_rank(work: Callable[[Any], object]) -> None:
    """Call `work` with the launcher's payload. A failure is left for the launcher, which reports the first."""
    folder = Path(sys.argv[1])
    _set_up()
    # The launcher removes the folder when the job ends.
    exit_with_parent(int(sys.argv[2]), wanted=lambda: folder.exists() and not (folder / FAILURE_FILE).exists())
    try:
        work(pickle.loads((folder / JOB_FILE).read_bytes()))
    except Exception as error:
        post(folder / FAILURE_FILE, describe_failure(error))
        sys.stdout.flush()
        os._exit(1)  # an orderly exit would wait for ranks that are stuck in a collective
    if dist.is_initialized():
        dist.destroy_process_group()
    sys.stdout.flush()
    os._exit(0)  # everything is written, and an orderly shutdown of torch would only cost time


def be_rank(payload: RankPayload) -> int:
    """Train in this process, which another launcher has made a rank. Return the signal that stopped it, or 0."""
    _set_up()
    if "TORCHELASTIC_RUN_ID" in os.environ:
        exit_with_parent()
    try:
        stopped = _work(payload, lambda: max(_received, default=0))
    except Exception as error:
        raise UserError(describe_failure(error)) from None
    if dist.is_initialized():
        dist.destroy_process_group()
    return stopped


def _set_up() -> None:
    escape_unencodable()
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, _: _received.append(number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)  # the launcher blocked them until now
    transformers_logging.disable_progress_bar()
    if os.environ.get("RANK", "0") != "0":
        transformers_logging.set_verbosity_error()


def _work(payload: RankPayload | ScoringPayload, stop_signal: StopSignal) -> int:
    mesh, stopped_by = Mesh.join(payload.job.config.topology), 0
    try:
        if isinstance(payload, ScoringPayload):
            score(payload, mesh, stop_signal)
        else:
            Trainer(payload.job, _agree(payload, mesh), mesh, stop_signal).run()
    except Stopped as stopped:
        stopped_by = stopped.signal
    mesh.barrier()  # no node reports success before the first has written everything
    return stopped_by


def _agree(payload: RankPayload, mesh: Mesh) -> StartState:
    """Return rank 0's start state, after checking that every node has the same job and sees the same output folder."""
    config, own = payload.job.as_config(payload.job.execution), payload.fingerprint
    facts = {f"{group}.{key}": v for group in _SHARED_GROUPS for key, v in asdict(getattr(config, group)).items()}
    facts = {key: value for key, value in facts.items() if key not in _OWN_KEYS} | own.model
    facts[TEMPLATE_DATE] = config.dataset.template_date
    facts |= {"the model's config": own.architecture, "the data's tokens": [own.tokens, own.held_out, own.shards]}
    start, first_facts = mesh.broadcast_object((payload.start, facts))
    assert start is not None
    problem = None
    if different := changes(first_facts, facts):
        problem = f"Rank {mesh.rank} and rank 0 were started with different settings: {'; '.join(different)}."
    elif not start.outputs.metrics.exists():
        problem = f"Rank {mesh.rank} cannot see {start.outputs.folder}. Set an output_dir that all nodes share."
    if problem := next(filter(None, mesh.all_gather_object(problem)), None):
        raise UserError(problem)
    return start


def _launched(payload: RankPayload | ScoringPayload) -> None:
    stop = Path(sys.argv[1]) / STOP_FILE

    def stop_signal() -> int:
        with suppress(FileNotFoundError):
            return int(stop.read_bytes())
        return max(_received, default=0)

    if stopped := _work(payload, stop_signal):
        post(stop, str(stopped))  # the launcher may not have received the signal itself


if __name__ == "__main__":
    run_rank(_launched)
