"""The training run, as each rank goes through it."""

import itertools
import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path

import torch

from app.batching.steps import Step, all_steps
from app.data.corpus import Corpus, Data
from app.messages import UserError, say
from app.training.answers import Answers
from app.training.checkpoints import Progress
from app.training.durable import published
from app.training.engine import Engine
from app.training.export import Exporter
from app.training.job import Job
from app.training.mesh import Mesh
from app.training.metrics import Metrics
from app.training.optimizer import build_optimizer, clip, learning_rate, update
from app.training.resume import Plan
from app.training.state import Saver, State

_RECORDS_NAMED = 32


def train(job: Job, plan: Plan, mesh: Mesh, stop_signal: Callable[[], int]) -> int:
    """Returns 0 once the model is exported, or the number of the signal that stopped the run after a save."""
    config, data, corpus = job.config, job.data, job.data.train
    last, progress = plan.run.steps, plan.progress

    engine = Engine.load(config, mesh, data.pad_id, job.tokens)
    model = engine.scorer.model
    optimizer = build_optimizer(model, config.optimizer)
    engine.check(corpus, data.longest)
    answers = Answers(engine, data, job.tokenizer, config.train.show_answers)
    answers.ask("before")

    state = State(model, optimizer, mesh)
    dropout_seed = config.train.seed + 1 + mesh.rank + (progress.step << 24)
    torch.manual_seed(dropout_seed)
    if progress.step:
        state.restore(plan.checkpoint(progress.step), dropout_seed)

    metrics = Metrics(plan.outputs.metrics, progress.step, last, active=mesh.is_main)
    with metrics, Saver(state, plan, config.checkpoint, mesh, engine.sharded) as saver:
        if progress.step == 0:
            metrics.evaluation(0, evaluate(engine, data))
        steps = itertools.islice(all_steps(corpus, plan.run.batches, progress.position), last - progress.step)
        started = time.perf_counter()
        for number, (step, batches) in enumerate(engine.prefetched(corpus, steps), start=progress.step + 1):
            if signal := mesh.largest(stop_signal()):
                saver.save(progress)
                metrics.stopped(progress.step)
                return signal
            saver.raise_any_failure()

            tokens = int(corpus.lengths[list(step.samples)].sum())
            supervised = int(corpus.supervised[list(step.samples)].sum())
            totals = engine.backward(batches, supervised, tokens)
            norm = clip(model, config.optimizer.max_grad_norm)
            (loss, computed, balance), grad_norm = totals.tolist(), norm.item()  # only here does the host wait
            if not math.isfinite(loss + balance + grad_norm):
                raise UserError(_diverged(number, loss, grad_norm, corpus, step, plan, mesh))
            lr = learning_rate(number, last, config.optimizer)
            update(optimizer, lr)

            metrics.step(
                step=number,
                epoch=step.epoch,
                loss=loss,
                **{"balance_loss": balance} if config.objective.balance_weight else {},
                grad_norm=grad_norm,
                lr=lr,
                records=len(step.records),
                tokens=tokens,
                supervised_tokens=supervised,
                computed_tokens=int(computed),
                seconds=time.perf_counter() - started,
            )
            progress = replace(progress, step=number, position=step.after)
            if number == last or _due(number, config.train.eval_every):
                metrics.evaluation(number, losses := evaluate(engine, data))
                if config.checkpoint.keep_best:
                    progress = progress.evaluated(losses["eval_loss"])
            final = number == last and config.checkpoint.every is not None
            if final or _due(number, config.checkpoint.every) or progress.best_step == number:
                saver.save(progress, background=number < last)
            started = time.perf_counter()
        saver.wait()

    state.require_finite(state.weights(), last)
    answers.ask("after")
    _export(job, plan, engine, state, progress)
    if mesh.is_main:
        answers.show()
    return 0


def evaluate(engine: Engine, data: Data) -> dict[str, float]:
    """The mean loss of all held-out tokens and, where the sets have names, of each set's."""
    if not data.held_out:
        return {}
    sums = {name: engine.summed_loss(corpus) for name, corpus in data.held_out.items()}
    counts = {name: int(corpus.supervised.sum()) for name, corpus in data.held_out.items()}
    named = {f"eval_loss/{name}": sums[name] / counts[name] for name in sums if name}
    return {"eval_loss": sum(sums.values()) / sum(counts.values()), **named}


def _due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


def _export(job: Job, plan: Plan, engine: Engine, state: State, progress: Progress) -> None:
    """model/ is published last, since it marks the run as finished."""
    lora, outputs, main = job.config.lora, plan.outputs, engine.mesh.is_main
    exporter = Exporter(engine, job.config.model, job.tokenizer, job.data.stop_ids)
    write = exporter.whole if lora.merge else exporter.adapter

    def into(folder: Path) -> AbstractContextManager[Path | None]:
        return published(folder) if main else nullcontext()

    with into(outputs.model) as last:
        write(last)
        if lora.rank and lora.merge:
            with into(outputs.adapter) as folder:
                exporter.adapter(folder)
        if progress.best_step is not None:
            engine.mesh.largest(0)  # the main rank gets here only once every checkpoint is published
            state.restore_weights(plan.checkpoint(progress.best_step))
            with into(outputs.best_model) as folder:
                write(folder)
            if main:
                say(f"The model of step {progress.best_step}, with the best held-out loss, is in {outputs.best_model}")


def _diverged(number: int, loss: float, grad_norm: float, corpus: Corpus, step: Step, plan: Plan, mesh: Mesh) -> str:
    origins = [corpus.origin(record) for record in step.records]
    records = "; ".join(origins[:_RECORDS_NAMED])
    if len(origins) > _RECORDS_NAMED:
        listing = plan.outputs.folder / f"step-{number}-records.txt"
        records += f"; and the rest in {listing}"
        if mesh.is_main:
            listing.write_text("\n".join(origins) + "\n", encoding="utf-8", errors="backslashreplace")
        mesh.largest(0)  # the first rank to fail ends the others
    return (
        f"Step {number} has loss {loss} and gradient norm {grad_norm}, so the run stops with no export, and with "
        f"its checkpoints as they were. Lower optimizer.lr, or look at the step's {len(origins)} records: {records}."
    )
