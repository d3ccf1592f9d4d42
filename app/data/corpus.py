"""A corpus holds the tokenized records of one source or a blend, in their split's order."""

import bisect
import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from app.data.images.image import PlacedImage
from app.data.issues import IssueCounts
from app.data.sample import PLAIN_SAMPLES, Sample, SampleSpec
from app.data.store.chunk import Chunk, Entry, arrays_of
from app.data.store.token_store import Store


@dataclass(frozen=True)
class Part:
    """A part is one tokenized split of one source."""

    name: str
    store: Store
    files: Sequence[str]
    fingerprint: str
    weight: float | None = None


class Corpus:
    """Records and samples are numbered consecutively across the parts."""

    def __init__(self, parts: Sequence[Part], spec: SampleSpec = PLAIN_SAMPLES) -> None:
        self.parts, self.spec, self._epoch = parts, spec, 1
        self.group_size, self.span_rule = spec.group_size, spec.span_rule
        contents = json.dumps([(part.store.digest, part.weight) for part in parts])
        self.digest = hashlib.sha256(contents.encode()).hexdigest()[:32]
        # Each part's records and samples in the split's order, as indices into its store. The records from one row
        # have the same split index, and keep their order.
        self._record_orders, self._sample_orders = [], []
        lengths, supervised, weights, counts = [], [], [], []
        self.is_weighted = any(part.store.is_weighted for part in parts)
        self.has_images = any(part.store.has_images for part in parts)
        for part in parts:
            arrays = part.store.arrays
            records = samples = np.argsort(arrays["split_indices"], kind="stable")
            if len(arrays["lengths"]) > len(records):
                samples = np.argsort(np.repeat(arrays["split_indices"], arrays["sample_counts"]), kind="stable")
            self._record_orders.append(records)
            self._sample_orders.append(samples)
            lengths.append(arrays["lengths"][samples])
            supervised.append(arrays["supervised"][samples])
            if self.is_weighted:
                weights.append(arrays["total_weights" if part.store.is_weighted else "supervised"][samples])
            counts.append(arrays["sample_counts"][records])
        self.lengths = np.concatenate(lengths, dtype=np.int64)
        self.supervised = np.concatenate(supervised, dtype=np.int64)
        self.total_weights = np.concatenate(weights, dtype=np.float64) if weights else self.supervised
        """Each entry sums the weights of one sample's supervised tokens, before any spans are drawn."""
        self._first_samples = np.concatenate([[0], np.cumsum(np.concatenate(counts), dtype=np.int64)])
        self._part_records: list[int] = np.cumsum([0, *map(len, counts)]).tolist()
        self._part_samples: list[int] = np.cumsum([0, *map(len, lengths)]).tolist()
        self.record_lengths = np.add.reduceat(self.lengths, self._first_samples[:-1])

    @classmethod
    def of_samples(cls, samples: Sequence[Sample]) -> "Corpus":
        """Make a corpus in memory, with each sample as a record. It has no named fields."""
        if any(sample.spans for sample in samples):
            raise ValueError("A corpus cannot store bidirectional spans.")
        entries = [Entry([replace(sample, fields={})], at, at, 0, 0) for at, sample in enumerate(samples)]
        return cls([Part("", Store.in_memory(Chunk(arrays_of(entries))), [""], "")])

    def __reduce__(self) -> tuple[Any, ...]:
        return Corpus, (self.parts, self.spec)

    def in_epoch(self, epoch: int) -> "Corpus":
        """Return a view of the same records that draws this epoch's random spans."""
        view = object.__new__(Corpus)
        vars(view).update(vars(self), _epoch=epoch)
        return view

    def __len__(self) -> int:
        return self._part_records[-1]

    @property
    def longest(self) -> int:
        return int(self.lengths.max())

    @property
    def largest_id(self) -> int:
        return max(part.store.largest_id for part in self.parts)

    @property
    def stop_ids(self) -> list[int]:
        """Return the stop tokens that occur as training targets."""
        return sorted({stop for part in self.parts for stop in part.store.stop_ids})

    @property
    def issue_counts(self) -> IssueCounts:
        return IssueCounts.total(part.store.issue_counts for part in self.parts)

    def samples_of(self, record: int) -> range:
        return range(self._first_samples[record], self._first_samples[record + 1])

    def answers_of(self, record: int) -> range:
        """Return a record's samples or, of a group, only the best one, such as a pair's chosen side."""
        return self.samples_of(record)[:: self.group_size]

    def field(self, name: str, samples: Iterable[int]) -> NDArray[Any]:
        return np.array([self.sample(index).fields[name] for index in samples], dtype=self.spec.fields[name])

    def sample(self, index: int) -> Sample:
        store, at = self._locate_sample(index)
        return store.sample(at) if self.span_rule is None else self.span_rule(store.sample(at), self._epoch)

    def images(self, index: int) -> tuple[PlacedImage, ...]:
        """Return a sample's images, without reading its tokens."""
        store, at = self._locate_sample(index)
        return store.images(at)

    def _locate_sample(self, index: int) -> tuple[Store, int]:
        number = bisect.bisect_right(self._part_samples, index) - 1
        return self.parts[number].store, self._sample_orders[number][index - self._part_samples[number]]

    def count_supervised(self, samples: Sequence[int]) -> int:
        """Count these samples' supervised tokens after spans are drawn; `self.supervised` counts them before."""
        if self.span_rule is None:
            return int(self.supervised[list(samples)].sum())
        return sum(int(np.count_nonzero(self.sample(index).supervised)) for index in samples)

    def total_weight(self, samples: Sequence[int]) -> float:
        """Sum the weights of these samples' supervised tokens. Without weights, the sum is their count."""
        if self.span_rule is None:
            return float(self.total_weights[list(samples)].sum())
        return sum(self.sample(index).total_weight for index in samples)

    def source_index(self, record: int) -> int:
        """Return the 0-based index of a record's row in its source."""
        part, at = self.locate(record)
        return int(part.store.arrays["source_indices"][at])

    def records_where(self, array: str, value: int) -> list[int]:
        """Return the records that have this value in the named per-record array of the stores."""
        values = (part.store.arrays[array][order] for part, order in zip(self.parts, self._record_orders, strict=True))
        return np.flatnonzero(np.concatenate(list(values)) == value).tolist()

    def locate(self, record: int) -> tuple[Part, int]:
        """Return a record's part, and the record's index in that part's store."""
        number = bisect.bisect_right(self._part_records, record) - 1
        return self.parts[number], int(self._record_orders[number][record - self._part_records[number]])

    def origin(self, record: int) -> str:
        part, at = self.locate(record)
        return f"{part.files[part.store.arrays['files'][at]]}:{part.store.arrays['lines'][at]}"

    def shares(self) -> list[int]:
        """Return how many records an epoch takes from each part."""
        weights = [part.weight for part in self.parts if part.weight is not None]
        if not weights:
            return np.diff(self._part_records).tolist()
        return [max(round(len(self) * weight / sum(weights)), 1) for weight in weights]

    def epoch_records(self, epoch: int) -> NDArray[np.int64]:
        """Return an epoch's records before any shuffle. Epochs count from 1.

        In a weighted blend each part repeats in a fixed order, so that no record comes again before all of
        its part's have come, and the parts are evenly interleaved.
        """
        if self.parts[0].weight is None:
            return np.arange(len(self))
        drawn, moments = [], []
        for first, order, share in zip(self._part_records, self._record_orders, self.shares(), strict=False):
            cycle = np.random.default_rng(0).permutation(len(order))
            turns = np.arange((epoch - 1) * share, epoch * share)
            picked = cycle[turns % len(order)]
            drawn.append(first + picked[np.lexsort((picked, turns // len(order)))])
            moments.append((np.arange(share) + 0.5) / share)
        return np.concatenate(drawn)[np.argsort(np.concatenate(moments), kind="stable")]
