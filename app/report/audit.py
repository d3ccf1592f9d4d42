"""This module computes statistics of a whole tokenized data set: lengths, duplicates, conflicts and padding."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from app.batching.batcher import Batcher
from app.batching.budgets import BudgetSurvey, longest_unit, sample_steps
from app.batching.sampler import epoch_steps
from app.config import CollatorConfig, Config, Layout
from app.config.batches import BatchSettings
from app.data.corpus import Corpus
from app.data.fields import LABEL
from app.data.sample import Sample

PADDING_STEPS = 200
COMPARED_RECORDS = 2**19
_BINS = 10


@dataclass(frozen=True)
class Repeats:
    count: int
    examples: list[tuple[str, str]]
    """Each example gives the origin of a record, and that of the record that it matches."""


@dataclass(frozen=True)
class LayoutUse:
    padding: float
    """This share of the computed tokens is padding."""
    shared: float
    """Shared prefixes save this share of the samples' tokens."""
    budget: int


def whole_lengths(corpus: Corpus) -> NDArray[np.int64]:
    """Return the samples' lengths before `dataset.max_length` dropped or cut any, in no particular order."""
    lengths, counts = np.unique(corpus.lengths, return_counts=True)
    samples = Counter(dict(zip(lengths.tolist(), counts.tolist(), strict=True)))
    issues = corpus.issue_counts
    samples.update({int(length): count for length, count in issues.overlong.items()})
    samples -= Counter({int(length): count for length, count in issues.shortened.items()})
    return np.repeat(list(samples), list(samples.values()))


def histogram(corpus: Corpus) -> list[tuple[int, int, int]]:
    """Return each bin's shortest length, longest length and number of samples. Dropped samples count too."""
    lengths = whole_lengths(corpus)
    low, high = int(lengths.min()), int(lengths.max())
    width = (high - low) // _BINS + 1
    counts = np.bincount((lengths - low) // width).tolist()
    return [(low + at * width, min(low + (at + 1) * width - 1, high), count) for at, count in enumerate(counts)]


def record_digests(corpus: Corpus) -> list[bytes]:
    digests = []
    for record in range(min(len(corpus), COMPARED_RECORDS)):
        samples = map(corpus.sample, corpus.samples_of(record))
        contents = b"".join(_contents(sample, 0, len(sample)) + repr(sample.fields).encode() for sample in samples)
        digests.append(hashlib.blake2b(contents, digest_size=12).digest())
    return digests


def _contents(sample: Sample, start: int, end: int) -> bytes:
    """Return some of a sample's tokens with the digests of their images, which the tokens do not tell apart."""
    digests = (image.ref.digest for image in sample.images if start <= image.start < end)
    return sample.input_ids[start:end].tobytes() + "".join(digests).encode()


def repeats(corpus: Corpus, digests: list[bytes], other: Corpus, other_digests: list[bytes]) -> Repeats:
    """Find the records of `corpus` whose tokens `other` has too. Within one corpus, a first copy does not count."""
    first: dict[bytes, int] = {}
    for record, digest in enumerate(other_digests):
        first.setdefault(digest, record)
    pairs = [
        (record, first[digest])
        for record, digest in enumerate(digests)
        if digest in first and (other is not corpus or first[digest] != record)
    ]
    return _repeats_of(pairs, corpus, other)


def is_labelled(corpus: Corpus) -> bool:
    return LABEL in corpus.spec.fields


def answer_digests(corpus: Corpus) -> Iterator[tuple[int, bytes, bytes]]:
    """Yield the record, prompt digest and answer digest of each prompted answer. A pair counts by its chosen side.

    A labelled record's whole text stands for its prompt, and its label for its answer.
    """
    for record in range(min(len(corpus), COMPARED_RECORDS)):
        for index in corpus.answers_of(record):
            sample, context, done = corpus.sample(index), hashlib.blake2b(digest_size=12), 0
            if is_labelled(corpus):
                context.update(_contents(sample, 0, len(sample)))
                yield record, context.digest(), repr(sample.fields[LABEL]).encode()
                continue
            edges = np.flatnonzero(np.diff(sample.supervised, prepend=False, append=False)).reshape(-1, 2)
            if len(edges) and edges[0, 0] == 1:
                continue  # the sample has no prompt: it is plain text, or its prompts are trained
            for start, end in edges.tolist():
                context.update(_contents(sample, done, start))
                answer = hashlib.blake2b(sample.input_ids[start:end].tobytes(), digest_size=12)
                yield record, context.digest(), answer.digest()
                done = start


class Answers:
    """This index holds the answers that a corpus gives to each of its prompts."""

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
        """Find the records whose answer differs from that of the first record with the same prompt."""
        return _repeats_of(list(self._conflicts.items()), self._corpus, self._corpus)

    def contradicted(self, held_out: Corpus) -> Repeats:
        """Find the held-out records whose prompt is trained with another answer."""
        found: dict[int, int] = {}
        for record, prompt, answer in answer_digests(held_out):
            first, first_answer = self._first.get(prompt, (None, None))
            if (other := self._second.get(prompt) if answer == first_answer else first) is not None:
                found.setdefault(record, other)
        return _repeats_of(list(found.items()), held_out, self._corpus)


def _repeats_of(pairs: list[tuple[int, int]], corpus: Corpus, other: Corpus) -> Repeats:
    return Repeats(len(pairs), [(corpus.origin(record), other.origin(twin)) for record, twin in pairs[:3]])


def layout_use(corpus: Corpus, config: Config, layout: Layout) -> LayoutUse | None:
    """Measure padding and sharing over the first steps, given unlimited memory. Return None if a row is too short."""
    collator = config.collator
    if layout is not collator.layout:
        share_prefixes = collator.share_prefixes or collator.layout is Layout.bshd  # bshd cannot ask for sharing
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
