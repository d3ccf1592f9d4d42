"""The training run, as each rank goes through it."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from app.batching.sampler import Step, all_steps
from app.checkpoint.resume import StartState
from app.checkpoint.state import Saver, State
from app.config import Config
from app.config.execution import Execution
from app.launch.job import Job
from app.messages import UserError
from app.parallel.mesh import Mesh
from app.training.engine import Engine, RankStep
from app.training.evaluation.answers import Answers
from app.training.metrics import Metrics
from app.training.optimizer import build_optimizer, clip, learning_rate, update
from app.training.publishing import publish
from app.training.reference import take_references

_RECORDS_NAMED = 32
_UNREADABLE = 255  # above any signal's number


def train(job: Job, plan: StartState, mesh: Mesh, stop_signal: Callable[[], int]) -> int:
    """Returns 0 once the model is exported, or the number of the signal that stopped the run after a save."""
    job = replace(job, config=plan.execution.applied_to(job.config))
    config, data = job.config, job.data
    last, progress = plan.run.steps, plan.progress

    engine = Engine.load(config, mesh, data.pad_id, job.tokens)
    engine.use(plan.execution, on_fallback=lambda execution: _save_choice(execution, config, plan, mesh))
    model = engine.loss_model.model
    optimizer = build_optimizer(model, config.optimizer)
    engine.check(data.train, data.longest)
    answers = Answers(engine, data, job.tokenizer, config)
    answers.ask("before")
    if signal := take_references(engine, job, plan, stop_signal):
        return signal

    state = State(model, optimizer, mesh)
    dropout_seed = config.train.seed + 1 + mesh.rank + (progress.step << 24)
    torch.manual_seed(dropout_seed)
    if progress.step:
        state.restore(plan.checkpoint(progress.step), dropout_seed)

    metrics = Metrics(plan.outputs.metrics, progress.step, last, active=mesh.is_main)
    with metrics, Saver(state, plan, config.checkpoint, mesh, engine.sharded) as saver:
        if progress.step == 0:
            metrics.evaluation(0, engine.evaluate(data.held_out))
        coming = engine.prefetched(
            itertools.islice(all_steps(data, plan.run.batches, progress.position), last - progress.step)
        )
        started = time.perf_counter()
        for number in range(progress.step + 1, last + 1):
            work, unreadable = _fetch(coming)
            if signal := mesh.all_reduce_max(stop_signal() if work else _UNREADABLE):
                saver.save(progress)
                metrics.stopped(progress.step)
                if signal == _UNREADABLE:
                    raise UserError(max(mesh.all_gather_object(unreadable)))
                return signal
            saver.raise_any_failure()
            assert work is not None

            values = engine.backward(work)
            if not math.isfinite(sum(values.values())):
                raise UserError(_diverged(number, values, work.step, plan, mesh))
            clip(model, values["grad_norm"], config.optimizer.max_grad_norm)
            lr = learning_rate(number, last, config.optimizer)
            update(optimizer, lr)

            step = work.step
            if data.stream is not None and step.after.steps == 1 and mesh.is_main:
                metrics.left_out(step.corpus)
            metrics.step(
                step=number,
                epoch=step.after.epoch,
                **values,
                lr=lr,
                records=len(step.records),
                tokens=work.tokens,
                supervised_tokens=work.supervised,
                seconds=time.perf_counter() - started,
            )
            progress = replace(progress, step=number, position=step.after)
            if number == last or _due(number, config.train.eval_every):
                metrics.evaluation(number, losses := engine.evaluate(data.held_out))
                if config.checkpoint.keep_best:
                    progress = progress.evaluated(losses["eval_loss"])
            final = number == last and config.checkpoint.every is not None
            if final or _due(number, config.checkpoint.every) or progress.best_step == number:
                saver.save(progress, background=number < last)
            started = time.perf_counter()
        saver.wait()

    state.require_finite(state.weights(), last)
    answers.ask("after")
    if mesh.is_main:
        answers.save(plan.outputs.answers)
    publish(job, plan, engine, state, progress)
    if mesh.is_main:
        answers.show()
    return 0


def _save_choice(execution: Execution, config: Config, plan: StartState, mesh: Mesh) -> None:
    if mesh.is_main:
        plan.outputs.save_config(execution.applied_to(config))


def _fetch(coming: Iterator[RankStep]) -> tuple[RankStep | None, str]:
    """A stream may meet a bad record or a lost shard at any step. The steps before it are then saved."""
    try:
        return next(coming), ""
    except UserError as error:
        return None, str(error)


def _due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


def _diverged(number: int, values: dict[str, float], step: Step, plan: StartState, mesh: Mesh) -> str:
    origins = [step.corpus.origin(record) for record in step.records]
    records = "; ".join(origins[:_RECORDS_NAMED])
    if len(origins) > _RECORDS_NAMED:
        listing = plan.outputs.folder / f"step-{number}-records.txt"
        records += f"; and the rest in {listing}"
        if mesh.is_main:
            listing.write_text("\n".join(origins) + "\n", encoding="utf-8", errors="backslashreplace")
        mesh.barrier()  # the first rank to fail ends the others
    return (
        f"Step {number} has loss {values['loss']} and gradient norm {values['grad_norm']}, so the run stops with no "
        f"export, and with its checkpoints as they were. Lower optimizer.lr, or look at the step's {len(origins)} "
        f"records: {records}."
    )
