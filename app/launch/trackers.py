"""Weights & Biases, TensorBoard and MLflow, through their makers' clients, each imported only when it is chosen.

The tracker belongs to the launching process, which follows metrics.jsonl. Its run is therefore closed with the job's
true status even when a rank is killed outright.
"""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Protocol

from app.checkpoint.resume import StartState
from app.config import Config, Logger, LoggerConfig
from app.config.flat import flat_values
from app.extras import require_extra
from app.messages import UserError, first_line, say, warn
from app.report.metrics import Line, following


class Tracker(Protocol):
    def log(self, line: Line) -> None: ...

    def finish(self, succeeded: bool) -> None: ...


def require_tracker(logger: LoggerConfig) -> None:
    if logger.name in (Logger.tensorboard, Logger.mlflow):
        require_extra(logger.name, logger.name, f"logger={logger.name}")


@contextmanager
def tracked(config: Config, start: StartState, sweep: str | None) -> Iterator[None]:
    if config.logger.name is Logger.local:
        yield
        return
    tracker, succeeded, lost = _TRACKERS[config.logger.name](config, start, sweep), False, []

    def send(lines: list[Line], _: bool) -> None:
        for line in lines:
            try:
                tracker.log(line)
            except Exception as error:  # a server that is down is not worth a run, and clients share no base class
                lost.append(line)
                if len(lost) == 1:
                    warn(f"Could not log step {line['step']} to {config.logger.name}: {first_line(error)}")

    try:
        with following(start.outputs.metrics, send):
            yield
        succeeded = True
    finally:
        if lost:
            warn(f"{len(lost):,} line(s) of {start.outputs.metrics} did not reach {config.logger.name}.")
        tracker.finish(succeeded)


class _Wandb:
    def __init__(self, config: Config, start: StartState, sweep: str | None) -> None:
        import wandb

        logger = config.logger
        try:
            self._run = wandb.init(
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
        self._run.define_metric("*", step_metric="step")

    def log(self, line: Line) -> None:
        self._run.log(line)

    def finish(self, succeeded: bool) -> None:
        self._run.finish(exit_code=0 if succeeded else 1)


class _TensorBoard:
    def __init__(self, config: Config, start: StartState, sweep: str | None) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # What an earlier start logged past the checkpoint is hidden, since those steps are taken again.
        first_step = start.progress.step + 1 if start.progress.step else 0
        self._writer = SummaryWriter(str(start.outputs.folder / "tensorboard"), purge_step=first_step, flush_secs=10)

    def log(self, line: Line) -> None:
        for name, value in line.items():
            if name != "step":
                self._writer.add_scalar(name, value, line["step"])

    def finish(self, succeeded: bool) -> None:
        self._writer.close()


class _Mlflow:
    """A resumed run is found by a tag. Its parameters stay those of its first start, since MLflow never changes one."""

    def __init__(self, config: Config, start: StartState, sweep: str | None) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        logger, folder = config.logger, start.outputs.folder
        uri = logger.uri or os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{folder / 'mlflow.db'}"
        if uri.startswith("file:") or ":" not in uri:  # MLflow wants to be told that a plain folder is meant
            os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
            uri = uri if uri.startswith("file:") else Path(uri).expanduser().absolute().as_uri()
        tags = {"spanloom_run": start.run.id} | ({"group": group} if (group := logger.group or sweep) else {})
        try:
            self._client = client = mlflow.MlflowClient(uri)
            known = client.get_experiment_by_name(logger.project)
            experiment = known.experiment_id if known else client.create_experiment(logger.project)
            if earlier := client.search_runs([experiment], f"tags.spanloom_run = '{start.run.id}'"):
                self._id = earlier[0].info.run_id
                client.update_run(self._id, "RUNNING")
            else:
                self._id = client.create_run(experiment, tags=tags, run_name=logger.run_name).info.run_id
                values = flat_values(config).items()
                client.log_batch(self._id, params=[mlflow.entities.Param(_for_mlflow(k), str(v)) for k, v in values])
        except Exception as error:
            raise UserError(f"Could not start the MLflow run: {first_line(error)}\nCheck logger.uri.") from None
        if uri.startswith(("sqlite:", "file:")):  # any other may hold a password
            say(f"MLflow has this run in {uri}")

    def log(self, line: Line) -> None:
        from mlflow.entities import Metric

        now, values = int(1000 * time.time()), ((name, value) for name, value in line.items() if name != "step")
        self._client.log_batch(
            self._id, [Metric(_for_mlflow(name), value, now, line["step"]) for name, value in values]
        )

    def finish(self, succeeded: bool) -> None:
        try:
            self._client.set_terminated(self._id, "FINISHED" if succeeded else "FAILED")
        except Exception as error:
            warn(f"Could not close the MLflow run: {first_line(error)}")


def _for_mlflow(name: str) -> str:
    return re.sub(r"[^\w./ -]", "_", name)


_TRACKERS: dict[Logger, Callable[[Config, StartState, str | None], Tracker]] = {
    Logger.wandb: _Wandb,
    Logger.tensorboard: _TensorBoard,
    Logger.mlflow: _Mlflow,
}
