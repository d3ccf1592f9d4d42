"""The training run, as each rank goes through it."""

import math
import time
from collections.abc import Iterable

import torch

from app.checkpoint.manifest import Progress
from app.checkpoint.resume import StartState
from app.checkpoint.saver import Saver
from app.checkpoint.state import TrainState
from app.config.monitor import Monitor
from app.data.stream import Stream
from app.parallel.mesh import Mesh
from app.report.findings import Findings
from app.training.build import build_engine
from app.training.checks import check_gradients, check_start
from app.training.engine import RankStep
from app.training.evaluation.answers import Answers
from app.training.evaluation.base import evaluate
from app.training.evaluation.generation import MetricFailed
from app.training.evaluation.suite import build_evaluators, worst_records, wrong_answers
from app.training.failures import divergence
from app.training.feed import Interrupted, StopSignal, feed_steps
from app.training.job import Job
from app.training.metrics import Metrics
from app.training.optimizer import Updater, learning_rate
from app.training.publishing import publish
from app.training.reference import ObjectiveSetup


class Trainer:
    """Every rank makes one, and calls `run`. That raises `Stopped`, after a save, if a signal ends the run."""

    def __init__(self, job: Job, start: StartState, mesh: Mesh, stop_signal: StopSignal) -> None:
        self.job, self.start, self.mesh, self.stop_signal = job, start, mesh, stop_signal
        self.config = config = job.config.with_execution(start.execution)
        self.engine = build_engine(config, mesh, job.data.pad_id, job.tokens)
        check_start(self.engine, job.data.inspected, job.data.longest)
        self.engine.on_fallback = self._save_config
        if mesh.is_main:
            self._save_config()
        self.updater = Updater(self.engine.model, config.optimizer, self.engine.routes.optimizer, self.engine.parallel)
        self.state = TrainState(self.engine.model, self.updater.optimizer, mesh)
        self.progress: Progress = start.progress
        self.evaluators = build_evaluators(job, self.engine, self._stop_ids)
        self.findings = Findings.read(start.outputs.folder) if mesh.is_main and start.progress.step else Findings()

    def run(self) -> None:
        engine, data, start = self.engine, self.job.data, self.start
        # All of this sees the original weights, even in a run that resumes.
        answers = Answers(engine, data, self.job.tokenizer, self.config.show_answers)
        answers.generate("before", self._stop_ids())
        engine.objective.set_up(ObjectiveSetup(engine, self.job, start.run.fingerprint, start.run, self.stop_signal))
        self._restore()

        metrics = Metrics(start.outputs.metrics, self.progress.step, start.run.steps, active=self.mesh.is_main)
        with metrics, Saver(self.state, start, self.config.checkpoint, self.mesh) as saver:
            self._save_findings(metrics)
            try:
                self._train(feed_steps(engine, data.train, start, self.stop_signal, metrics), metrics, saver)
            except Interrupted as interruption:
                saver.save(self.progress)
                metrics.stopped(self.progress.step)
                self.mesh.barrier()  # the first rank to fail ends the others, even in the middle of that save
                raise interruption.cause from None
            self._save_findings(metrics)

        self.state.require_finite(self.state.weights(), self.progress.step)
        answers.generate("after", self._stop_ids())
        if self.mesh.is_main:
            answers.save(start.outputs.answers)
        publish(self.job, start.outputs, engine, self.progress, self._stop_ids())
        if self.mesh.is_main:
            answers.show()

    def _train(self, steps: Iterable[RankStep], metrics: Metrics, saver: Saver) -> None:
        config, total = self.config, self.start.run.steps
        # A stopped run that is told to end where it stands has no step left, but still its last evaluation.
        ends_here = self.progress.step == total and not self.mesh.broadcast_object(metrics.has_evaluation(total))
        if self.progress.step == 0 or ends_here:
            self._evaluate(metrics)
            saver.save_if_due(self.progress)
        if self._is_out_of_patience():  # it was stopped between its last checkpoint and its export
            return
        started = time.perf_counter()
        for number, rank_step in enumerate(steps, start=self.progress.step + 1):
            results = self.engine.backward(rank_step)
            if not math.isfinite(sum(results.values())):
                saver.wait()
                raise divergence(number, results, rank_step.step, self.start.outputs.folder, self.mesh)
            if number == self.start.progress.step + 1:
                check_gradients(self.engine)
            lr = learning_rate(number, total, config.optimizer)
            self.updater.step(lr, results["grad_norm"])

            metrics.step(number, rank_step, results, lr, seconds=time.perf_counter() - started)
            self.progress = self.progress.after(rank_step.step, streamed=isinstance(self.job.data.train, Stream))
            if number == total or (config.eval_every and number % config.eval_every == 0):
                self._evaluate(metrics)
            saver.save_if_due(self.progress, stops_early=self._is_out_of_patience())
            if self._is_out_of_patience():
                break
            started = time.perf_counter()
        saver.wait()

    def _evaluate(self, metrics: Metrics) -> None:
        settings, monitor, step = self.config.evaluation, Monitor.of(self.config.evaluation), self.progress.step
        if not self.job.data.held_out:
            return
        try:
            found = evaluate(self.evaluators)
        except MetricFailed as error:
            raise Interrupted(error) from None
        if self.config.checkpoint.keep_best:
            self.progress = self.progress.with_best(found.metrics[monitor.key], monitor)
        if settings.patience is not None:
            self.progress = self.progress.with_plateau(found.metrics[monitor.key], monitor)
        if self.mesh.is_main:
            self.findings = Findings({}, step, worst_records(self.job, found), wrong_answers(self.job, found))
        self._save_findings(metrics)
        stops = self._is_out_of_patience() and step < self.start.run.steps
        reason = f"{monitor.key} has not improved in {settings.patience} evaluation(s)." if stops else None
        metrics.evaluation(step, found.metrics, reason)

    def _is_out_of_patience(self) -> bool:
        return self.progress.is_out_of(self.config.evaluation.patience)

    def _save_config(self) -> None:
        self.start.outputs.save_config(self.engine.as_config())

    def _save_findings(self, metrics: Metrics) -> None:
        if self.mesh.is_main:
            self.findings.warnings = self.job.data.warnings(metrics.streamed)
            self.findings.save(self.start.outputs.folder)

    def _restore(self) -> None:
        # Dropout differs between ranks, and does not repeat an earlier start's if the ranks have changed.
        step = self.progress.step
        dropout_seed = self.config.model.seed + 1 + self.mesh.rank + (step << 24)
        torch.manual_seed(dropout_seed)
        if step:
            self.state.restore(self.start.outputs.checkpoint(step), dropout_seed)

    def _stop_ids(self) -> list[int]:
        return sorted({*self.job.data.inspected.stop_ids, *self.progress.stream_stop_ids})
