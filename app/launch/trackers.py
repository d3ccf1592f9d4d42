"""Weights & Biases.

The run belongs to the launching process, which follows metrics.jsonl. It is therefore closed with the
job's true status even when a rank is killed outright.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from app.checkpoint.resume import StartState
from app.config import Config, Logger
from app.messages import UserError, first_line
from app.report.metrics import read_metrics

_POLL_SECONDS = 1.0


@contextmanager
def tracked(config: Config, start: StartState, sweep: str | None) -> Iterator[None]:
    if config.logger.name is not Logger.wandb:
        yield
        return
    run = _init(config, start, sweep)
    done, metrics = threading.Event(), start.outputs.metrics
    sent = metrics.stat().st_size  # W&B has had the earlier lines

    def follow() -> None:
        offset, last = sent, False
        while not last:
            last = done.wait(_POLL_SECONDS)
            lines, offset = read_metrics(metrics, offset)
            for line in lines:
                run.log(line)

    follower = threading.Thread(target=follow, daemon=True)
    follower.start()
    exit_code = 1
    try:
        yield
        exit_code = 0
    finally:
        done.set()
        follower.join()
        run.finish(exit_code=exit_code)


def _init(config: Config, start: StartState, sweep: str | None) -> Any:
    import wandb  # slow, and absent on some nodes that never ask for it

    logger = config.logger
    try:
        run = wandb.init(
            project=logger.project,
            entity=logger.entity,
            group=logger.group or sweep,
            name=logger.run_name,
            mode=None if logger.mode is None else logger.mode.value,
            id=start.run.id,
            resume="allow" if start.progress.step else None,
            dir=start.outputs.folder,
            config=asdict(config),
        )
    except wandb.Error as error:
        raise UserError(
            f"Could not start the W&B run: {first_line(error)}\nRun `wandb login`, or add logger.mode=offline."
        ) from None
    run.define_metric("*", step_metric="step")
    return run
