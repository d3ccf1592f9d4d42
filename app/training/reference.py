"""What an objective may ask for before step 1: the original weights' log-probabilities, which are kept on the disk."""

import functools
import hashlib
import itertools
import json
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from app.atomic import published_file
from app.batching.microbatch import moved
from app.batching.sampler import Step, all_steps
from app.checkpoint.fingerprint import Digest, RunFingerprint
from app.checkpoint.manifest import Run
from app.data.cache import cache_folder
from app.data.corpus import Corpus
from app.messages import Stopped, UserError, say, warn
from app.objectives.forward_pass import ForwardPass
from app.progress import ProgressBar
from app.training.engine import Engine
from app.training.evaluation.loss import held_out_steps
from app.training.feed import StopSignal
from app.training.job import Job

REFERENCE_VERSION = 1
_SAVE_SECONDS = 300

LogProbabilities = NDArray[np.float64]
"""For each sample of a corpus. NaN where it is not known."""


@dataclass(frozen=True)
class ObjectiveSetup:
    """The `SetupContext` of a run. No checkpoint may be loaded yet. Any adapter is as the run began it."""

    engine: Engine
    job: Job
    fingerprint: RunFingerprint
    run: Run | None
    """None where the model is only evaluated."""
    stop_signal: StopSignal

    @property
    def model(self) -> PreTrainedModel:
        return self.engine.model

    def reference_log_probabilities(self) -> dict[str, LogProbabilities]:
        data, run, mesh = self.job.data, self.run, self.engine.mesh
        if not isinstance(data.train, Corpus) or data.train.span_rule is not None:
            raise UserError(
                "This objective scores its samples ahead, so it cannot use streaming or bidirectional spans."
            )
        # In the run's own micro-batches, whose rounding the first step then repeats exactly.
        wanted = [] if run is None else [(data.train, itertools.islice(all_steps(data.train, run.batches), run.steps))]
        wanted += [(corpus, itertools.islice(held_out_steps(corpus), None)) for corpus in data.held_out.values()]
        found = {}
        for corpus, steps in wanted:
            path = self._cache_file(corpus)
            known = mesh.broadcast_object(_read(path, len(corpus.lengths)) if mesh.is_main else np.empty(0))
            if lacking := _steps_with_new_samples(steps, np.isnan(known)):
                self._complete(known, lacking, path)
            found[corpus.digest] = known
        return found

    def _complete(self, known: LogProbabilities, steps: list[Step], path: Path) -> None:
        engine, mesh, signal = self.engine, self.engine.mesh, 0
        began = saved = time.monotonic()
        bar = ProgressBar("Reference", len(steps), passing=True, shown=mesh.is_main)
        with engine.evaluating(), bar:
            for rank_step in bar.over(engine.prefetched(steps)):
                if signal := mesh.all_reduce_max(self.stop_signal()):
                    break
                samples, times = np.unique(rank_step.step.samples, return_counts=True)  # a blend may repeat one
                sums = engine.sum_passes(rank_step, len(samples), functools.partial(_by_sample, samples))
                known[samples] = np.where(np.isnan(known[samples]), sums / times, known[samples])
                if mesh.is_main and time.monotonic() - saved > _SAVE_SECONDS:
                    _write(path, known)
                    saved = time.monotonic()
        if mesh.is_main:
            _write(path, known)
            say(f"The reference model's log-probabilities took {time.monotonic() - began:.2f} s. Cached in {path}")
        if signal:
            raise Stopped(signal)

    def _cache_file(self, corpus: Corpus) -> Path:
        config, fingerprint, spec = self.job.config, self.fingerprint, self.job.config.model
        batches = config.batches if self.run is None else self.run.batches
        facts = [fingerprint.model[Digest.weights], fingerprint.architecture, self.job.tokens.added, corpus.digest]
        facts += [spec.precision, spec.seed if spec.base.random_init else None]
        facts += filter(None, [spec.base.quantize, fingerprint.model[Digest.adapter]])
        if spec.bf16:  # where the layout's rounding would show in the rewards
            layout = [
                config.topology.dp,
                config.topology.cp,
                config.topology.sharded,
                not spec.freezes_weights,
                config.topology.ep,
            ]
            facts += [layout, asdict(self.engine.batcher.config), asdict(batches), self.engine.mesh.device.type]
        key = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]
        return cache_folder(config.data.common.cache_dir) / f"reference-v{REFERENCE_VERSION}-{key}.npy"


def _steps_with_new_samples(steps: Iterable[Step], missing: NDArray[np.bool_]) -> list[Step]:
    chosen, left = [], int(missing.sum())
    for step in steps:
        if not left:
            break
        if new := int(missing[np.unique(step.samples)].sum()):
            chosen.append(step)
            missing[list(step.samples)] = False
            left -= new
    return chosen


def _by_sample(samples: NDArray[np.int64], forward: ForwardPass) -> Tensor:
    """This pass's part of the log-probability of each of the sorted `samples`."""
    own = forward.own_log_probabilities()
    indices = moved(torch.from_numpy(np.searchsorted(samples, forward.sample_ids)), own.device)
    return own.new_zeros(len(samples)).index_add_(0, indices, own)


def _read(path: Path, samples: int) -> LogProbabilities:
    if path.exists():
        try:
            return np.load(path).reshape(samples)
        except (OSError, ValueError, EOFError):
            warn(f"{path} is damaged. Computing it again.")
    return np.full(samples, np.nan)


def _write(path: Path, known: LogProbabilities) -> None:
    try:
        with published_file(path) as partial, partial.open("wb") as file:
            np.save(file, known)
    except OSError as error:
        warn(f"Could not cache the reference in {path.parent}: {error.strerror}. A resumed run will compute it again.")
