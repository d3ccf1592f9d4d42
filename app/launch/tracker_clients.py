"""Each class here logs one run to Weights & Biases, TensorBoard or MLflow, and imports only its own client."""

import itertools
import os
import re
import shlex
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from app.config import Config, Logger, LoggerConfig
from app.config.conversion import flat_values, nested_values
from app.messages import HIDDEN, UserError, first_line, public_setting, say, warn, without_secrets
from app.report.metrics import Line

URI_VARIABLE = "MLFLOW_TRACKING_URI"
_WANDB_START_SECONDS = 30
_WANDB_FINISH_SECONDS = 15
_MLFLOW_BATCH = 1000  # the most metrics that a server takes in one request


@dataclass(frozen=True)
class TrackedRun:
    logger: LoggerConfig
    folder: Path
    id: str
    group: str | None
    resumed_after: int = 0


class Tracker(Protocol):
    """A call that raises is made again later. So is `connect`, before it."""

    def connect(self) -> None:
        """Open the run. Raise `UserError` if the settings are wrong, so that another try cannot help."""

    def describe(self, config: Config) -> None: ...

    def log(self, lines: list[Line]) -> None: ...

    def finish(self, succeeded: bool) -> None: ...

    def how_to_send_later(self) -> str: ...


class Wandb:
    """W&B's own process writes the run to the disk, and uploads it from there in batches."""

    def __init__(self, run: TrackedRun) -> None:
        import wandb

        self._wandb = wandb
        self._target = run
        self._mode = None if run.logger.mode is None else run.logger.mode.value
        self._folders: list[str] = []
        self._run: Any = None
        self._logged: set[tuple[float, str]] = set()
        began = time.monotonic()
        try:
            self.connect()  # on the main thread, since it may ask the user to log in
        except wandb.Error as error:
            cause = without_secrets(first_line(error))
            if time.monotonic() - began < _WANDB_START_SECONDS:
                raise UserError(
                    f"Could not start the W&B run: {cause}\nRun `wandb login`, or add logger.mode=offline."
                ) from None
            self._mode = "offline"
            self.connect()
            warn(f"W&B does not answer ({cause}), so this run is logged offline. {self.how_to_send_later()}")

    def connect(self) -> None:
        if self._run is not None:
            return
        target = self._target
        limits = {"init_timeout": _WANDB_START_SECONDS, "finish_timeout": _WANDB_FINISH_SECONDS}
        limits = {name: seconds for name, seconds in limits.items() if f"WANDB_{name.upper()}" not in os.environ}
        self._run = self._wandb.init(
            project=target.logger.project,
            entity=target.logger.entity,
            group=target.group,
            name=target.logger.run_name,
            mode=self._mode,  # type: ignore[arg-type]
            id=target.id,
            resume="allow" if target.resumed_after or self._folders else None,
            dir=target.folder,
            settings={**limits, "finish_timeout_raises": True},
        )
        self._folders.append(str(Path(self._run.dir).parent))
        self._run.define_metric("*", step_metric="step")

    def describe(self, config: Config) -> None:
        self._call(lambda: self._run.config.update(public_setting(nested_values(config)), allow_val_change=True))

    def log(self, lines: list[Line]) -> None:
        for line in lines:
            if (name := (line["step"], _loss_key(line))) not in self._logged:
                self._call(lambda line=line: self._run.log(line))
                self._logged.add(name)

    def finish(self, succeeded: bool) -> None:
        try:
            self._call(lambda: self._run.finish(exit_code=0 if succeeded else 1))
        except TimeoutError:
            warn(f"W&B did not take all of the run in time. {self.how_to_send_later()}")

    def how_to_send_later(self) -> str:
        return f"To send it later, run: {shlex.join(['wandb', 'sync', *self._folders])}"

    def _call(self, action: Callable[..., object]) -> None:
        """A SIGTERM to every process ends W&B's too. The next `connect` then starts another, for the same run."""
        try:
            action()
        except TimeoutError:
            raise
        except Exception:
            # Left to the interpreter's exit, this would print a traceback.
            with suppress(Exception, SystemExit):
                self._run.finish(exit_code=1)
            with suppress(Exception, SystemExit):
                self._wandb.teardown()
            self._run = None
            raise


class TensorBoard:
    def __init__(self, run: TrackedRun) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # What an earlier start logged past the checkpoint is hidden, since those steps are taken again.
        first_step = run.resumed_after + 1 if run.resumed_after else 0
        self._folder = run.folder
        self._writer = SummaryWriter(str(run.folder / "tensorboard"), purge_step=first_step, flush_secs=10)

    def connect(self) -> None:
        pass

    def describe(self, config: Config) -> None:
        pass

    def log(self, lines: list[Line]) -> None:
        for line in lines:
            for name, value in line.items():
                if name != "step":
                    self._writer.add_scalar(name, value, line["step"])

    def finish(self, succeeded: bool) -> None:
        self._writer.close()

    def how_to_send_later(self) -> str:
        return f"To write it later, run: {_sync_command(self._folder)}"


class Mlflow:
    """A run is found again by a tag, and gets only the lines that it lacks.

    Its parameters stay those of its first start, since MLflow never changes one.
    """

    def __init__(self, run: TrackedRun) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        uri = mlflow_uri(run.logger) or f"sqlite:///{run.folder / 'mlflow.db'}"
        if uri.startswith("file:") or (":" not in uri and uri != "databricks"):
            os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")  # MLflow wants to be told that a folder is meant
            uri = uri if uri.startswith("file:") else Path(uri).expanduser().absolute().as_uri()
        if without_secrets(uri) != uri:  # MLflow would print a link to the run, with the password
            os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"
        self._mlflow = mlflow
        self._target = run
        self._uri = uri
        self._held: set[tuple[float, str, float]] = set()
        self._parameters: set[str] = set()
        say(f"MLflow has this run in {without_secrets(uri)}")

    def connect(self) -> None:
        try:
            self._open_run()
        except Exception as error:
            status = error.get_http_status_code() if isinstance(error, self._mlflow.MlflowException) else 500
            if self._uri.startswith(("http", "databricks")) and (status >= 500 or status == 429):
                raise
            cause = without_secrets(first_line(error))
            raise UserError(f"Could not start the MLflow run: {cause}\nCheck logger.uri.") from None

    def _open_run(self) -> None:
        target = self._target
        self._client = client = self._mlflow.MlflowClient(self._uri)
        known = client.get_experiment_by_name(target.logger.project)
        experiment = known.experiment_id if known else client.create_experiment(target.logger.project)
        if earlier := client.search_runs([experiment], f"tags.spanloom_run = '{target.id}'"):
            self._id = earlier[0].info.run_id
            self._parameters = set(earlier[0].data.params)
            history = [client.get_metric_history(self._id, key) for key in ("loss", "eval_loss")]
            self._held = {(metric.step, metric.key, metric.value) for metric in itertools.chain(*history)}
            client.update_run(self._id, "RUNNING")
        else:
            tags = {"spanloom_run": target.id} | ({"group": target.group} if target.group else {})
            self._id = client.create_run(experiment, tags=tags, run_name=target.logger.run_name).info.run_id

    def describe(self, config: Config) -> None:
        values = {_for_mlflow(key): str(value) for key, value in public_setting(flat_values(config)).items()}
        new = [self._mlflow.entities.Param(key, text) for key, text in values.items() if key not in self._parameters]
        self._log_batch("params", new)
        self._parameters |= set(values)

    def log(self, lines: list[Line]) -> None:
        now = int(1000 * time.time())
        batch: list[Any] = []
        for line in lines:
            if (line["step"], _loss_key(line), line.get(_loss_key(line))) in self._held:
                continue
            if len(batch) + len(line) > _MLFLOW_BATCH:  # a line is never split, so its loss stands for all of it
                self._log_batch("metrics", batch)
                batch = []
            values = ((_for_mlflow(name), value) for name, value in line.items() if name != "step")
            batch += [self._mlflow.entities.Metric(name, value, now, line["step"]) for name, value in values]
        self._log_batch("metrics", batch)

    def _log_batch(self, kind: str, batch: list[Any]) -> None:
        """A name that MLflow refuses is left out, since it would otherwise hold back all that follows it."""
        try:
            if batch:
                self._client.log_batch(self._id, **{kind: batch})
        except self._mlflow.MlflowException as error:
            if error.error_code != "INVALID_PARAMETER_VALUE":
                raise
            names = list(dict.fromkeys(entry.key for entry in batch))
            if len(names) == 1:
                warn(f"MLflow refuses {names[0]}: {without_secrets(first_line(error))}")
                return
            for name in names:
                self._log_batch(kind, [entry for entry in batch if entry.key == name])

    def finish(self, succeeded: bool) -> None:
        self._client.set_terminated(self._id, "FINISHED" if succeeded else "FAILED")

    def how_to_send_later(self) -> str:
        uri = without_secrets(self._uri)
        group = [f"logger.group={self._target.group}"] if self._target.group else []
        command = _sync_command(self._target.folder, f"logger.uri={uri}", *group)
        first = "" if uri == self._uri else f"put the password in place of {HIDDEN} and "
        return f"To send the rest later, {first}run: {command}"


def mlflow_uri(logger: LoggerConfig) -> str | None:
    """Return the tracking URI. Where `logger.uri` has its password hidden, the environment has the whole."""
    whole = os.environ.get(URI_VARIABLE, "")
    if logger.uri is None or HIDDEN not in logger.uri:
        return logger.uri or whole or None
    for uri in (whole, *re.split(r",(?=\w[\w+]*://)", whole)):  # a sweep may be over several
        if uri != logger.uri and without_secrets(uri) == logger.uri:
            return uri
    raise UserError(
        f"logger.uri is {logger.uri}, since no file of a run keeps the password. Give logger.uri with the password, or "
        f"set {URI_VARIABLE} to it."
    )


def _sync_command(folder: Path, *overrides: str) -> str:
    return shlex.join(["python", "-m", "app.sync", str(folder), *overrides])


def _loss_key(line: Line) -> str:
    return "loss" if "loss" in line else "eval_loss"


def _for_mlflow(name: str) -> str:
    return re.sub(r"[^\w./ -]", "_", name)


CLIENTS: dict[Logger, Callable[[TrackedRun], Tracker]] = {
    Logger.wandb: Wandb,
    Logger.tensorboard: TensorBoard,
    Logger.mlflow: Mlflow,
}
