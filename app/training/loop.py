"""This module holds the training loop that every rank runs."""

import math
import shlex
import time
from collections.abc import Iterable
from dataclasses import replace

import torch

from app.checkpoint.manifest import RUN_MANIFEST, Checkpoint, Progress, write_manifest
from app.checkpoint.resume import StartState
from app.checkpoint.saver import Saver
from app.checkpoint.state import TrainState
from app.config import Optimizer
from app.config.monitor import Evaluation
from app.config.schedule import Interval
from app.data.stream import Stream
from app.messages import warn
from app.parallel.mesh import Mesh
from app.report.findings import Findings
from app.training.build import build_engine
from app.training.checks import check_gradients, check_start
from app.training.engine import RankStep
from app.training.evaluation.answers import Answers, MetricFailed
from app.training.evaluation.base import evaluate
from app.training.evaluation.suite import build_evaluators, findings_of, write_records
from app.training.failures import divergence
from app.training.feed import Interrupted, StopSignal, feed_steps
from app.training.job import Job
from app.training.metrics import Metrics
from app.training.optimizer import Updater, learning_rate, muon_matrices
from app.training.publishing import publish
from app.training.reference import ObjectiveSetup


class Trainer:
    """Every rank builds a trainer and calls `run`, which saves a checkpoint and raises `Stopped` on a stop signal."""

    def __init__(self, job: Job, start: StartState, mesh: Mesh, stop_signal: StopSignal) -> None:
        self.job, self.start, self.mesh, self.stop_signal = job, start, mesh, stop_signal
        self.config = config = job.config
        self.engine = build_engine(replace(job, execution=start.execution), mesh, job.data.pad_id)
        check_start(self.engine, job.data)
        self.engine.on_fallback = self._save_config
        if mesh.is_main:
            self._save_config()
            self._save_manifest(start.progress)
        route = self.engine.routes.optimizer
        self.updater = Updater(self.engine.model, config.optimizer, route, self.engine.parallel, mesh.loss_group)
        uses_muon = config.optimizer.name is Optimizer.muon
        if uses_muon and mesh.is_main and not muon_matrices(self.engine.model, config.optimizer):
            warn("No matrix of the decoder layers trains, so optimizer=muon updates every parameter with AdamW.")
        self.state = TrainState(self.engine.model, self.updater.optimizer, mesh)
        self.progress: Progress = start.progress
        self.evaluators = build_evaluators(job, self.engine, self._stop_ids)
        self.findings = Findings.read(start.outputs.folder) if mesh.is_main and start.progress.step else Findings()

    def run(self) -> None:
        engine, data, start = self.engine, self.job.data, self.start
        # Everything before `_restore` sees the original weights, even in a resumed run.
        answers = Answers(engine, data, self.job.tokenizer, self.config.given.train.show_answers)
        answers.generate("before", self._stop_ids())
        engine.objective.set_up(ObjectiveSetup(engine, self.job, start.run.fingerprint, start.run, self.stop_signal))
        self._save_original_if_best()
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
            self._save_manifest(self.progress)
        publish(self.job, start, engine, self._progress_to_export(), self._stop_ids())
        if self.mesh.is_main:
            answers.show()

    def _train(self, steps: Iterable[RankStep], metrics: Metrics, saver: Saver) -> None:
        config, total = self.config, self.start.run.steps
        eval_every = Interval.of(config.given.train.eval_every)
        # A resumed run that is shortened to its current step has no step left, but still needs its last evaluation.
        ends_here = self.progress.step == total and not self.mesh.broadcast_object(metrics.has_evaluation(total))
        if self.progress.step == 0 or ends_here:
            self._evaluate(metrics)
            saver.save_if_due(self.progress)
        if self._is_out_of_patience():  # the run had stopped early, and was interrupted before its export
            return
        started = time.perf_counter()
        for number, rank_step in enumerate(steps, start=self.progress.step + 1):
            results = self.engine.backward(rank_step)
            if not math.isfinite(sum(results.values())):
                saver.wait()
                raise divergence(number, results, rank_step.step, self.start.outputs.folder, self.mesh)
            if number == self.start.progress.step + 1:
                check_gradients(self.engine)
            lr = learning_rate(number, total, config.optimizer, self.start.run.first_steps)
            self.updater.step(lr, results["grad_norm"])

            metrics.step(number, rank_step, results, lr, seconds=time.perf_counter() - started)
            self.progress = self.progress.after(rank_step.step, streamed=isinstance(self.job.data.train, Stream))
            ends_epoch = rank_step.step.ends_epoch
            if number == total or (eval_every and eval_every.is_due(number, total, ends_epoch)):
                self._evaluate(metrics)
            saver.save_if_due(self.progress, stops_early=self._is_out_of_patience(), ends_epoch=ends_epoch)
            if self._is_out_of_patience():
                break
            started = time.perf_counter()
        saver.wait()

    def _evaluate(self, metrics: Metrics) -> None:
        settings, monitor, step = self.config.evaluation, self.job.monitor, self.progress.step
        if not self.job.data.held_out:
            return
        try:
            found = evaluate(self.evaluators)
        except MetricFailed as error:
            raise Interrupted(error) from None
        evaluation = Evaluation(step, found.metrics.get(monitor.key, math.nan), found.metrics.get("eval_loss"))
        if self.config.checkpoint.keep_best:
            self.progress = self.progress.with_best(evaluation, monitor)
        if settings.patience is not None:
            self.progress = self.progress.with_plateau(evaluation, monitor)
        if self.mesh.is_main:
            write_records(self.job, found, self.start.outputs.records)
            self.findings = findings_of(self.job, found, step)
        self._save_findings(metrics)
        stops = self._is_out_of_patience() and step < self.start.run.steps
        reason = f"{monitor.key} has not improved in {settings.patience} evaluation(s)." if stops else None
        metrics.evaluation(step, found.metrics, reason)

    def _is_out_of_patience(self) -> bool:
        return self.progress.is_out_of(self.config.evaluation.patience)

    def _save_original_if_best(self) -> None:
        """A resume that turns on `keep_best` may find that no step has beaten the original weights."""
        best = self.progress.best
        if best is None or best.step or self.mesh.broadcast_object(self.start.outputs.checkpoint(0).exists()):
            return
        with Saver(self.state, self.start, self.config.checkpoint, self.mesh) as saver:
            saver.save(Progress(best=best, best_saved=best))

    def _progress_to_export(self) -> Progress:
        """If the best step's checkpoint is gone, no worse step is exported as the best."""
        best, saved = self.progress.best, self.progress.best_saved
        if best is None or best == saved:
            return self.progress
        text = (
            f"There is no best_model/: step {best.step} had the best {self.job.monitor.key}, {best.value:.4f}, but its "
            "checkpoint is gone."
        )
        if saved is not None:
            run = shlex.quote(f"export.run={self.start.outputs.folder}")
            text += (
                f" Of those that are kept, step {saved.step} is best, with {saved.value:.4f}. To export it: "
                f"python -m app.export {run} export.step={saved.step} output_dir=FOLDER"
            )
        if self.mesh.is_main:
            warn(text)
        return replace(self.progress, best=None)

    def _save_manifest(self, progress: Progress) -> None:
        write_manifest(Checkpoint(self.start.outputs.folder, self.start.run, progress, files={}), RUN_MANIFEST)

    def _save_config(self) -> None:
        self.start.outputs.save_config(self.job.as_config(self.engine.execution))

    def _save_findings(self, metrics: Metrics) -> None:
        if self.mesh.is_main:
            self.findings.warnings = self.job.data.warnings(metrics.streamed)
            self.findings.prompt_form = self.job.data.prompt_form
            self.findings.save(self.start.outputs.folder)

    def _restore(self) -> None:
        # The seed differs by rank and step, so a run that resumes on other ranks does not repeat its dropout masks.
        step = self.progress.step
        dropout_seed = self.config.model.seed + 1 + self.mesh.rank + (step << 24)
        torch.manual_seed(dropout_seed)
        if step:
            self.state.restore(self.start.outputs.checkpoint(step), dropout_seed)

    def _stop_ids(self) -> list[int]:
        return sorted({*self.job.data.inspected.stop_ids, *self.progress.stream_stop_ids})
