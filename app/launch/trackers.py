"""A thread of the launcher sends metrics.jsonl to the run's tracker, and the job waits only briefly for it.

Since the tracker belongs to the launching process, its run is closed with the job's true status even when a rank is
killed outright.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from app.checkpoint.outputs import Outputs
from app.checkpoint.resume import StartState
from app.config import Config, Logger, LoggerConfig
from app.extras import require_extra
from app.launch.tracker_clients import CLIENTS, TrackedRun, Tracker, mlflow_uri
from app.messages import Stopped, UserError, first_line, warn, without_secrets
from app.report.metrics import read_metrics

_START_SECONDS = 10.0  # long enough to learn of a wrong password before the weights load
_END_SECONDS = 25.0
_STOPPED_SECONDS = 10.0  # Slurm kills a job 30 s after its SIGTERM, and the checkpoint has taken some of them
_POLL_SECONDS = 1.0
_LONGEST_PAUSE = 60.0
_RETRIES_VARIABLE = "MLFLOW_HTTP_REQUEST_MAX_RETRIES"


def require_tracker(logger: LoggerConfig) -> None:
    if logger.name in (Logger.tensorboard, Logger.mlflow):
        require_extra(logger.name, logger.name, f"logger={logger.name}")
    if logger.name is Logger.mlflow:
        mlflow_uri(logger)


@contextmanager
def tracked(config: Config, start: StartState, sweep: str | None) -> Iterator[None]:
    logger = config.logger
    if logger.name is Logger.local:
        yield
        return
    run = TrackedRun(logger, start.outputs.folder, start.run.id, logger.group or sweep, start.progress.step)
    # MLflow tells which lines it has, so it also gets those that an earlier start could not send.
    offset = 0 if logger.name is Logger.mlflow else start.outputs.metrics.stat().st_size
    with _without_client_retries():
        sender = _Sender(CLIENTS[logger.name](run), logger.name, start.outputs, offset)
        sender.start()
        succeeded = False
        seconds = _END_SECONDS
        try:
            yield
            succeeded = True
        except (Stopped, KeyboardInterrupt):
            seconds = _STOPPED_SECONDS
            raise
        finally:
            sender.end(succeeded, seconds)


def send_run(run: TrackedRun, outputs: Outputs) -> None:
    """Send all that a run has logged, and wait for as long as that takes."""
    require_tracker(run.logger)
    with _without_client_retries():
        tracker = CLIENTS[run.logger.name](run)
        try:
            tracker.connect()
            tracker.describe(outputs.saved_config())
            tracker.log(outputs.lines())
            tracker.finish(outputs.model.exists())
        except UserError:
            raise
        except Exception as error:  # the clients share no base class
            raise UserError(
                f"Could not log to {run.logger.name}: {without_secrets(first_line(error))}\n"
                "Run the same command again when it answers."
            ) from None


class _Sender:
    """The file is the queue: each round sends what has been added since the last round that succeeded."""

    def __init__(self, tracker: Tracker, name: str, outputs: Outputs, offset: int) -> None:
        self._tracker = tracker
        self._name = name
        self._outputs = outputs
        self._offset = offset
        self._earlier_size = outputs.metrics.stat().st_size
        self._connected = False
        self._described = False
        self._succeeded = False
        self._error: Exception | None = None
        self._warned = False
        self._tried = threading.Event()
        self._ending = threading.Event()
        self._abandoned = threading.Event()
        self._done = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._run, daemon=True).start()
        if self._tried.wait(_START_SECONDS) and isinstance(self._error, UserError):
            self._abandoned.set()
            self._ending.set()
            raise self._error

    def end(self, succeeded: bool, seconds: float) -> None:
        self._succeeded = succeeded
        self._ending.set()
        try:
            self._done.wait(seconds)
        finally:
            self._abandoned.set()
            if not self._done.is_set():
                warn(
                    f"{self._name} has not taken all of {self._outputs.metrics}, and the job does not wait for it. "
                    f"{self._tracker.how_to_send_later()}"
                )

    def _run(self) -> None:
        pause = _POLL_SECONDS
        while not self._abandoned.is_set():
            last = self._ending.is_set()
            try:
                self._send(last)
            except Exception as error:  # a server that is down is not worth a run, and clients share no base class
                self._failed(error)
                pause = min(2 * pause, _LONGEST_PAUSE)
            else:
                if last:
                    self._done.set()
                    return
                pause = _POLL_SECONDS
            if last:
                self._abandoned.wait(_POLL_SECONDS)
            else:
                self._ending.wait(pause)

    def _send(self, last: bool) -> None:
        if not self._connected:
            self._tracker.connect()
            self._connected = True
            self._tried.set()
        lines, offset = read_metrics(self._outputs.metrics, self._offset)
        # The ranks rewrite config.yaml after their start-up check, and before their first line.
        if not self._described and (offset > self._earlier_size or last):
            self._tracker.describe(self._outputs.saved_config())
            self._described = True
        self._tracker.log(lines)
        self._offset = offset
        if last:
            self._tracker.finish(self._succeeded)

    def _failed(self, error: Exception) -> None:
        self._connected = False
        self._error = error
        is_refusal = isinstance(error, UserError) and not self._tried.is_set()  # `start` or `end` reports that
        if not (self._warned or is_refusal or self._abandoned.is_set()):
            self._warned = True
            warn(f"Could not log to {self._name}, which will be tried again: {without_secrets(first_line(error))}")
        self._tried.set()


@contextmanager
def _without_client_retries() -> Iterator[None]:
    """MLflow's client would retry one call for four minutes, and say nothing until then."""
    is_ours = _RETRIES_VARIABLE not in os.environ
    os.environ.setdefault(_RETRIES_VARIABLE, "0")
    try:
        yield
    finally:
        if is_ours:
            os.environ.pop(_RETRIES_VARIABLE, None)
