"""The objective's loss and metrics on held-out data."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from app.batching.sampler import Step, epoch_steps
from app.config.batches import BatchSettings
from app.data.corpus import Corpus
from app.training.engine import Engine

# Records that are laid out together. Their number does not change the result.
_RECORDS = 1024


def held_out_steps(corpus: Corpus) -> Iterator[Step]:
    return epoch_steps(corpus, BatchSettings(records=_RECORDS, shuffle=False), epoch=1)


def held_out_metrics(engine: Engine, held_out: dict[str, Corpus]) -> dict[str, float]:
    """Over all held-out records, each counted once, and over each set that has a name."""
    found = {name: _sums_and_counts(engine, corpus) for name, corpus in held_out.items()}
    sets = {"": np.sum(list(found.values()), axis=0)} if found else {}
    sets |= {f"/{name}": both for name, both in found.items() if name}
    return {
        f"eval_{metric}{suffix}": value
        for suffix, (sums, counts) in sets.items()
        for metric, value in engine.metrics((sums / counts).tolist()).items()
    }


def _sums_and_counts(engine: Engine, corpus: Corpus) -> NDArray[np.float64]:
    terms = len(engine.objective.weights)
    found = np.zeros((2, terms))
    with engine.evaluating():
        for rank_step in engine.prefetched(held_out_steps(corpus)):
            found += [engine.sum_passes(rank_step, terms, engine.term_sums), rank_step.counts]
    return found
