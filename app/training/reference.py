"""This module computes the reference model's log-probabilities for an objective before step 1, and caches them."""

import hashlib
import itertools
import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedModel

from app.batching.sampler import Step, all_steps
from app.checkpoint.fingerprint import Digest, RunFingerprint
from app.checkpoint.manifest import Run
from app.config.sources import cache_folder
from app.data.corpus import Corpus
from app.data.sample import Sample
from app.files import published_file
from app.messages import Stopped, UserError, say, warn
from app.progress import ProgressBar
from app.training.engine import Engine
from app.training.evaluation.loss import held_out_steps
from app.training.feed import StopSignal
from app.training.job import Job

REFERENCE_VERSION = 1
_SAVE_SECONDS = 300
_BY_CONTENT = np.dtype([("digest", "S32"), ("value", "<f8")])

LogProbabilities = NDArray[np.float64]
"""The array has a value for each sample of a corpus, which is NaN until it has been computed."""


@dataclass(frozen=True)
class ObjectiveSetup:
    """Use this `SetupContext` before any checkpoint is loaded, while the weights and any adapter are untrained."""

    engine: Engine
    job: Job
    fingerprint: RunFingerprint
    run: Run | None
    """The run is None when the model is only evaluated."""
    stop_signal: StopSignal

    @property
    def model(self) -> PreTrainedModel:
        return self.engine.model

    @property
    def max_length(self) -> int:
        """The limit is the model's and not `dataset.max_length`, whose default depends on the layout."""
        architecture, longest = self.job.model.architecture, self.job.data.longest
        limits = [architecture.safe_width, architecture.attention_chunk or architecture.context]
        return max(min(limits), longest)

    def reference_log_probabilities(self) -> dict[str, LogProbabilities]:
        return {corpus.digest: self._of_corpus(corpus, steps) for corpus, steps in self._coming_steps()}

    def reference_scorer(
        self, samples_of: Callable[[Step], Sequence[Sample]]
    ) -> Callable[[Sequence[Sample]], LogProbabilities]:
        known: dict[bytes, float] = {}
        for corpus, steps in self._coming_steps():
            known |= self._by_content(corpus, steps, samples_of)
        return lambda samples: np.array([known[_digest(sample)] for sample in samples])

    def _coming_steps(self) -> list[tuple[Corpus, Iterator[Step]]]:
        """Return the steps of the run, and those of an evaluation of each held-out set."""
        data, run = self.job.data, self.run
        if not isinstance(data.train, Corpus) or data.train.span_rule is not None:
            raise UserError(
                "This objective scores its samples ahead, so it cannot use streaming or bidirectional spans."
            )
        held_out = [(corpus, held_out_steps(corpus)) for corpus in data.held_out.values()]
        if run is None:
            return held_out
        return [(data.train, itertools.islice(all_steps(data.train, run.batches), run.steps)), *held_out]

    def _of_corpus(self, corpus: Corpus, steps: Iterable[Step]) -> LogProbabilities:
        """Samples are scored in the run's own micro-batches, so that step 1 has exactly the same rounding."""
        engine, path = self.engine, self._cache_file(corpus)
        known = self._read(path, np.full(len(corpus.lengths), np.nan), lambda found: found.reshape(len(corpus.lengths)))
        lacking = _steps_with_new_samples(steps, np.isnan(known))

        def work() -> Iterator[None]:
            for rank_step in engine.prefetched(lacking):
                samples = np.unique(rank_step.step.samples)
                known[samples] = np.where(np.isnan(known[samples]), engine.log_probabilities(rank_step), known[samples])
                yield

        self._complete(work(), len(lacking), path, lambda: known)
        return known

    def _by_content(
        self, corpus: Corpus, steps: Iterable[Step], samples_of: Callable[[Step], Sequence[Sample]]
    ) -> dict[bytes, float]:
        """A step's samples are scored together, so that those with one prompt share it."""
        path = self._cache_file(corpus, "-samples")
        known = dict(self._read(path, np.empty(0, _BY_CONTENT), lambda found: found.astype(_BY_CONTENT)).tolist())
        lacking = [step for step in steps if any(_digest(sample) not in known for sample in samples_of(step))]

        def work() -> Iterator[None]:
            for step in lacking:
                new = {digest: own for own in samples_of(step) if (digest := _digest(own)) not in known}
                known.update(zip(new, self.engine.score_samples(list(new.values())).tolist(), strict=True))
                yield

        self._complete(work(), len(lacking), path, lambda: np.array(list(known.items()), _BY_CONTENT))
        return known

    def _read(self, path: Path, empty: NDArray[Any], checked: Callable[[NDArray[Any]], NDArray[Any]]) -> NDArray[Any]:
        """Return the main rank's cached array, or the `empty` one."""
        found = empty
        if self.engine.mesh.is_main and path.exists():
            try:
                found = checked(np.load(path))
            except (OSError, ValueError, EOFError):
                warn(f"{path} is damaged. Computing it again.")
        return self.engine.mesh.broadcast_object(found)

    def _complete(self, work: Iterator[None], steps: int, path: Path, known: Callable[[], NDArray[Any]]) -> None:
        """Run the `work`, which yields after each of its steps, and cache what is `known` from time to time."""
        if not steps:
            return
        mesh, signal = self.engine.mesh, 0
        began = saved = time.monotonic()
        with ProgressBar("Reference", steps, transient=True, shown=mesh.is_main) as bar:
            for _ in bar.over(work):
                if signal := mesh.all_reduce_max(self.stop_signal()):
                    break
                if mesh.is_main and time.monotonic() - saved > _SAVE_SECONDS:
                    _write(path, known())
                    saved = time.monotonic()
        if mesh.is_main:
            _write(path, known())
            say(f"The reference model's log-probabilities took {time.monotonic() - began:.2f} s. Cached in {path}")
        if signal:
            raise Stopped(signal)

    def _cache_file(self, corpus: Corpus, suffix: str = "") -> Path:
        config, fingerprint, spec = self.job.config, self.fingerprint, self.job.config.model
        batches = config.batches if self.run is None else self.run.batches
        facts = [fingerprint.model[Digest.weights], fingerprint.architecture, self.job.tokens.added, corpus.digest]
        facts += [spec.precision, spec.seed if spec.base.random_init else None]
        facts += filter(None, [spec.base.quantize, fingerprint.model[Digest.adapter]])
        if spec.bf16:  # bf16 rounding depends on the layout, and the difference would show in the rewards
            topology = config.topology
            layout = [topology.dp, topology.cp, topology.sharded, not spec.freezes_weights, topology.ep]
            facts += [layout, asdict(self.engine.batcher.config), asdict(batches), self.engine.mesh.device.type]
            facts += ["dora"] if spec.lora is not None and spec.lora.use_dora else []  # its norms round otherwise
        key = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]
        return cache_folder(config.data.common.cache_dir) / f"reference-v{REFERENCE_VERSION}-{key}{suffix}.npy"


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


def _digest(sample: Sample) -> bytes:
    images = "".join(image.ref.digest for image in sample.images).encode()
    contents = sample.input_ids.astype("<i4").tobytes() + sample.supervised.tobytes() + images
    return hashlib.blake2b(contents, digest_size=16).hexdigest().encode()


def _write(path: Path, known: NDArray[Any]) -> None:
    try:
        with published_file(path) as partial, partial.open("wb") as file:
            np.save(file, known)
    except OSError as error:
        warn(f"Could not cache the reference in {path.parent}: {error.strerror}. A resumed run will compute it again.")
