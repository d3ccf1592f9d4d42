"""Hands the loop its steps, and takes care of all that can come between two of them."""

import itertools
from collections.abc import Callable, Iterator

from app.batching.sampler import Step, all_steps
from app.checkpoint.resume import StartState
from app.data.corpus import Corpus
from app.data.stream import Stream
from app.messages import Stopped, UserError
from app.model.support import require_embeddings
from app.training.engine import Engine, RankStep
from app.training.metrics import Metrics

StopSignal = Callable[[], int]
"""The number of a signal that has asked this rank to stop, or 0."""

_UNREADABLE = 255  # above any signal's number


class Interrupted(Exception):
    """The run must end, on all ranks at the same step. What it has trained so far is sound, and worth saving."""

    def __init__(self, cause: Stopped | UserError) -> None:
        self.cause = cause


def feed_steps(
    engine: Engine, data: Corpus | Stream, start: StartState, stop_signal: StopSignal, metrics: Metrics
) -> Iterator[RankStep]:
    """The run's remaining steps. Raises `Interrupted` on a signal, or if a stream meets a bad record or file."""
    mesh, remaining = engine.mesh, start.run.steps - start.progress.step
    steps: Iterator[Step] = itertools.islice(all_steps(data, start.run.batches, start.progress.position), remaining)
    coming = engine.prefetched(steps)
    for _ in range(remaining):
        try:
            rank_step, problem = next(coming), ""
            require_embeddings(engine.model.config, rank_step.step.corpus.largest_id)  # a stream's is new
        except UserError as error:
            problem = str(error)
        signal = mesh.all_reduce_max(_UNREADABLE if problem else stop_signal())
        if signal == _UNREADABLE:
            raise Interrupted(UserError(max(mesh.all_gather_object(problem))))
        if signal:
            raise Interrupted(Stopped(signal))
        if isinstance(data, Stream) and rank_step.step.after.steps == 1:
            metrics.new_buffer(rank_step.step.corpus)
        yield rank_step
