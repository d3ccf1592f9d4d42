"""This module feeds the training loop its steps, and handles stop signals and stream failures between them."""

import itertools
import json
import zlib
from collections.abc import Callable, Iterator

from app.batching.prefix_tree import prefix_keys
from app.batching.sampler import Step, all_steps
from app.checkpoint.resume import StartState
from app.data.corpus import Corpus
from app.data.stream import Stream
from app.messages import Stopped, UserError
from app.model.support import require_embeddings
from app.training.engine import Engine, RankStep
from app.training.metrics import Metrics

StopSignal = Callable[[], int]
"""A `StopSignal` returns the number of the signal that has asked this rank to stop, or 0 if none has."""

_UNREADABLE = 255  # above any signal's number
_OUT_OF_STEP = (
    "The ranks have read different records from the stream, so the run stops before that step. A file could not be "
    "read on some of them, or has changed, or dataset.transform does not give the same result every time. "
    "The same command resumes from here."
)


class Interrupted(Exception):
    """The run must end, on all ranks at the same step. What it has trained so far is sound, and worth saving."""

    def __init__(self, cause: Stopped | UserError) -> None:
        self.cause = cause


def feed_steps(
    engine: Engine, data: Corpus | Stream, start: StartState, stop_signal: StopSignal, metrics: Metrics
) -> Iterator[RankStep]:
    """Yield the remaining steps. Raise `Interrupted` on a signal, or if a stream fails or differs between ranks."""
    mesh, remaining = engine.mesh, start.run.steps - start.progress.step
    steps: Iterator[Step] = itertools.islice(all_steps(data, start.run.batches, start.progress.position), remaining)
    coming = engine.prefetched(steps)
    for _ in range(remaining):
        try:
            rank_step, problem = next(coming), ""
            require_embeddings(engine.model.config, rank_step.step.corpus.largest_id)  # a stream brings new ids
        except UserError as error:
            problem = str(error)
        checksum = _checksum(rank_step.step) if isinstance(data, Stream) and not problem else 0
        own_signal = _UNREADABLE if problem else stop_signal()
        signal, highest, negated_lowest = mesh.all_reduce_maxima([own_signal, checksum, -checksum])
        if signal == _UNREADABLE:
            raise Interrupted(UserError(max(mesh.all_gather_object(problem))))
        if highest != -negated_lowest:
            raise Interrupted(UserError(_OUT_OF_STEP))
        if signal:
            raise Interrupted(Stopped(signal))
        if isinstance(data, Stream) and rank_step.step.after.steps == 1:
            metrics.new_buffer(rank_step.step.corpus)
        yield rank_step


def _checksum(step: Step) -> int:
    """Hash the step's tokens, masks, loss weights and fields, and the data position that a checkpoint would hold."""
    checksum = zlib.crc32(json.dumps([step.after.window, step.after.steps, step.after.cursors]).encode())
    for sample in map(step.corpus.sample, step.samples):
        checksum = zlib.crc32(prefix_keys(sample).tobytes() + sample.supervised.tobytes(), checksum)
        checksum = zlib.crc32(sample.supervised_weights.tobytes() + json.dumps(sample.fields).encode(), checksum)
    return checksum
