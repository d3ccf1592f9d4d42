"""DPO's reference: the original weights' log-probabilities, taken before any training and kept on the disk."""

import functools
import hashlib
import itertools
import json
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

from app.batching.microbatch import moved
from app.batching.sampler import Step, all_steps
from app.checkpoint.fingerprint import Digest
from app.checkpoint.resume import StartState
from app.config import Precision
from app.data.corpus import Corpus
from app.data.store.token_store import default_cache
from app.launch.job import Job
from app.messages import say, warn
from app.objectives.base import Preference, log_probabilities
from app.training.engine import Engine, held_out_steps
from app.training.passes import Batches

REFERENCE_VERSION = 1
_SAVE_SECONDS = 300


def take_references(engine: Engine, job: Job, plan: StartState, stop_signal: Callable[[], int]) -> int:
    """For the pairs that the run will reach. Returns the signal that stopped this, or 0.

    The weights must be the original ones: no checkpoint is loaded yet, and an adapter is still zero.
    """
    if not isinstance(engine.objective, Preference):
        return 0
    # In the run's own micro-batches, whose rounding the first step then repeats exactly.
    training = itertools.islice(all_steps(job.data, plan.run.batches), plan.run.steps)
    wanted = [(job.data.train, training), *((held, held_out_steps(held)) for held in job.data.held_out.values())]
    for corpus, steps in wanted:
        path = _cache(job, plan, corpus)
        known = engine.mesh.broadcast_object(_read(path, len(corpus.lengths)) if engine.mesh.is_main else np.empty(0))
        engine.objective.references[corpus.digest] = known
        if signal := _complete(engine, known, _lacking(steps, np.isnan(known)), path, stop_signal):
            return signal
    return 0


def _lacking(steps: Iterable[Step], missing: NDArray[np.bool_]) -> list[Step]:
    chosen, left = [], int(missing.sum())
    for step in steps:
        if not left:
            break
        if new := int(missing[np.unique(step.samples)].sum()):
            chosen.append(step)
            missing[list(step.samples)], left = False, left - new
    return chosen


def _complete(
    engine: Engine, known: NDArray[np.float64], steps: list[Step], path: Path, stop_signal: Callable[[], int]
) -> int:
    mesh, signal, saved = engine.mesh, 0, time.monotonic()
    if not steps:
        return 0
    began = saved
    bar = tqdm(engine.prefetched(steps), "Reference", len(steps), leave=False, delay=1, disable=not mesh.is_main)
    with engine.evaluating(), bar:
        for work in bar:
            if signal := mesh.all_reduce_max(stop_signal()):
                break
            samples, times = np.unique(work.step.samples, return_counts=True)
            found = engine.sum_passes(work, len(samples), functools.partial(_by_sample, engine, samples)) / times
            known[samples] = np.where(np.isnan(known[samples]), found, known[samples])
            if mesh.is_main and time.monotonic() - saved > _SAVE_SECONDS:
                _write(path, known)
                saved = time.monotonic()
    if mesh.is_main:
        _write(path, known)
        say(f"The reference's log-probabilities took {time.monotonic() - began:.2f} s, and are kept in {path}")
    return signal


def _by_sample(engine: Engine, samples: NDArray[np.int64], batches: Batches) -> Tensor:
    """This pass's part of the log-probability of each of the sorted `samples`."""
    ids, own, _ = log_probabilities(engine.loss_model, batches)
    places = moved(torch.from_numpy(np.searchsorted(samples, ids)), own.device)
    return own.new_zeros(len(samples)).index_add_(0, places, own)


def _cache(job: Job, plan: StartState, corpus: Corpus) -> Path:
    config, fingerprint = job.config, plan.run.fingerprint
    facts = [fingerprint.model[Digest.weights], fingerprint.architecture, job.tokens.added, corpus.digest]
    facts += [config.train.precision, config.train.seed if config.model.random_init else None]
    if config.train.precision is Precision.bf16:  # where the layout's rounding would show in the rewards
        layout = [config.parallel.dp, config.parallel.cp, config.parallel.shard, config.lora.rank is None]
        facts += [layout, asdict(config.collator), asdict(plan.run.batches), torch.cuda.is_available()]
    key = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]
    return Path(config.dataset.cache_dir or default_cache()).expanduser() / f"reference-v{REFERENCE_VERSION}-{key}.npy"


def _read(path: Path, samples: int) -> NDArray[np.float64]:
    """NaN where a sample's is not known."""
    if path.exists():
        try:
            return np.load(path).reshape(samples)
        except (OSError, ValueError, EOFError):
            warn(f"{path} is damaged, and is computed again.")
    return np.full(samples, np.nan)


def _write(path: Path, known: NDArray[np.float64]) -> None:
    own = path.with_suffix(f".{os.getpid()}.npy")
    try:
        np.save(own, known)
        own.replace(path)
    except OSError as error:
        warn(f"Could not keep the reference in {path.parent}: {error.strerror}. A resumed run will compute it again.")
