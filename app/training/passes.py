"""This module runs a rank's passes over one step, so that a failed pass does not leave the other ranks waiting."""

import gc
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack

import torch

from app.batching.microbatch import MicroBatch
from app.compat.distributed import compiler_failure
from app.config.execution import Failure
from app.messages import first_line, warn
from app.parallel.collectives import CollectiveLog
from app.parallel.parallelize import Parallelized
from app.training.failures import is_out_of_memory

Batches = Sequence[MicroBatch]


def run_passes(
    passes: Sequence[Batches],
    run: Callable[[Batches], object],
    models: Sequence[tuple[Parallelized, CollectiveLog]],
    survivable: Collection[Failure],
) -> Failure | None:
    """After a `survivable` failure, that pass and the rest run on dummy batches, and the step must be retried."""
    failure = None
    with ExitStack() as stack:
        for model, _ in models:
            stack.enter_context(model.computing())
        for number, batches in enumerate(passes, start=1):
            for model, log in models:
                log.start_pass()
                model.start_pass(last=number == len(passes))
            if failure is None:
                if (failure := _try(run, batches, survivable)) is None:
                    continue
                gc.collect()  # frees the failed pass's activations
                for model, log in models:
                    log.rewind()
                    model.recover()
            with torch.compiler.set_stance("force_eager"):  # a compiler needs memory too, and may be what failed
                run([batch.dummy() for batch in batches])
    return failure


def _try(run: Callable[[Batches], object], batches: Batches, survivable: Collection[Failure]) -> Failure | None:
    try:
        run(batches)
    except Exception as error:
        if is_out_of_memory(error) and Failure.memory in survivable:
            return Failure.memory
        if (cause := compiler_failure(error)) and Failure.compiler in survivable:
            warn(f"torch.compile failed: {first_line(cause)}")
            return Failure.compiler
        raise
    return None
