"""Statistics of a whole tokenized data set."""

import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from app.batching.batcher import Batcher
from app.batching.budgets import BudgetSurvey, longest_unit, sample_steps
from app.batching.sampler import epoch_steps
from app.config import CollatorConfig, Config, Layout
from app.config.batches import BatchSettings
from app.data.corpus import Corpus

PADDING_STEPS = 200
COMPARED_RECORDS = 2**19
_BINS = 10


@dataclass(frozen=True)
class Repeats:
    count: int
    examples: list[tuple[str, str]]
    """Where a record is, and where the one that it matches is."""


@dataclass(frozen=True)
class LayoutUse:
    padding: float
    """As a share of the computed tokens."""
    shared: float
    """The share of the samples' tokens that a shared prefix saves."""
    budget: int


def histogram(corpus: Corpus) -> list[tuple[int, int, int]]:
    """The shortest length, the longest and the number of samples in each bin."""
    low, high = int(corpus.lengths.min()), int(corpus.lengths.max())
    width = (high - low) // _BINS + 1
    counts = np.bincount((corpus.lengths - low) // width).tolist()
    return [(low + at * width, min(low + (at + 1) * width - 1, high), count) for at, count in enumerate(counts)]


def record_digests(corpus: Corpus) -> list[bytes]:
    digests = []
    for record in range(min(len(corpus), COMPARED_RECORDS)):
        tokens = b"".join(corpus.sample(index).input_ids.tobytes() for index in corpus.samples_of(record))
        digests.append(hashlib.blake2b(tokens, digest_size=12).digest())
    return digests


def repeats(corpus: Corpus, digests: list[bytes], other: Corpus, other_digests: list[bytes]) -> Repeats:
    """Records of `corpus` whose tokens `other` has too. Within one corpus, the first of a kind does not count."""
    first: dict[bytes, int] = {}
    for record, digest in enumerate(other_digests):
        first.setdefault(digest, record)
    pairs = [
        (record, first[digest])
        for record, digest in enumerate(digests)
        if digest in first and (other is not corpus or first[digest] != record)
    ]
    return _repeats_of(pairs, corpus, other)


def answer_digests(corpus: Corpus) -> Iterator[tuple[int, bytes, bytes]]:
    """For each answer that has a prompt: its record, and digests of both. A pair counts by its chosen side."""
    for record in range(min(len(corpus), COMPARED_RECORDS)):
        for index in corpus.samples_of(record)[: 1 if corpus.paired else None]:
            sample, context, done = corpus.sample(index), hashlib.blake2b(digest_size=12), 0
            edges = np.flatnonzero(np.diff(sample.supervised, prepend=False, append=False)).reshape(-1, 2)
            if len(edges) and edges[0, 0] == 1:
                continue  # plain text, or trained prompts
            for start, end in edges.tolist():
                context.update(sample.input_ids[done:start].tobytes())
                answer = hashlib.blake2b(sample.input_ids[start:end].tobytes(), digest_size=12)
                yield record, context.digest(), answer.digest()
                done = start


class Answers:
    """The answers that a corpus gives to each of its prompts."""

    def __init__(self, corpus: Corpus) -> None:
        self._corpus = corpus
        self._first: dict[bytes, tuple[int, bytes]] = {}
        self._second: dict[bytes, int] = {}
        self._conflicts: dict[int, int] = {}
        for record, prompt, answer in answer_digests(corpus):
            earlier, first_answer = self._first.setdefault(prompt, (record, answer))
            if answer != first_answer:
                self._second.setdefault(prompt, record)
                self._conflicts.setdefault(record, earlier)

    def conflicts(self) -> Repeats:
        """Records that answer a prompt otherwise than the first one with that prompt does."""
        return _repeats_of(list(self._conflicts.items()), self._corpus, self._corpus)

    def contradicted(self, held_out: Corpus) -> Repeats:
        """Held-out records with a prompt that is trained with another answer."""
        found: dict[int, int] = {}
        for record, prompt, answer in answer_digests(held_out):
            first, first_answer = self._first.get(prompt, (None, None))
            if (other := self._second.get(prompt) if answer == first_answer else first) is not None:
                found.setdefault(record, other)
        return _repeats_of(list(found.items()), held_out, self._corpus)


def _repeats_of(pairs: list[tuple[int, int]], corpus: Corpus, other: Corpus) -> Repeats:
    return Repeats(len(pairs), [(corpus.origin(record), other.origin(twin)) for record, twin in pairs[:3]])


def layout_use(corpus: Corpus, config: Config, layout: Layout) -> LayoutUse | None:
    """Over the first steps, with memory for any budget. None if the samples do not fit this collator's rows."""
    collator = config.collator
    if layout is not collator.layout:
        share_prefixes = collator.share_prefixes or collator.layout is Layout.bshd  # which could not have asked for it
        collator = CollatorConfig(layout, collator.max_tokens, share_prefixes)
    if layout is Layout.packed and longest_unit(corpus) > collator.budget:
        return None
    batcher = Batcher(collator, 0, config.parallel.dp or 1, config.parallel.cp)
    settings = BatchSettings.of(replace(config, collator=collator))
    if collator.max_tokens is None and layout is not Layout.packed:
        survey = BudgetSurvey(batcher, sample_steps(corpus, settings), longest_unit(corpus))
        batcher = batcher.with_budget(survey.sharing_budget())
    tokens = padding = computed = 0
    steps = epoch_steps(corpus, settings, epoch=1)
    for step in itertools.islice(steps, PADDING_STEPS):
        assignment = batcher.assign(step)
        tokens += int(corpus.lengths[list(step.samples)].sum())
        passes = (batches for rank in range(batcher.dp) for batches in batcher.batches(step, assignment, rank))
        for batch in itertools.chain.from_iterable(passes):
            padding += int(batch.padding_mask.sum())
            computed += batch.padding_mask.size
    return LayoutUse(padding / computed, 1 - (computed - padding) / tokens, batcher.config.budget)
