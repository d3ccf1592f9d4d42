"""Tokenized records in their split's order, from one source or a blend."""

import bisect
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from app.data.sample import Sample, SpanRule
from app.data.store.token_store import Store


@dataclass(frozen=True)
class Part:
    """One split of one source."""

    name: str
    store: Store
    files: Sequence[str]
    fingerprint: str
    weight: float | None = None


class Corpus:
    """Records and samples are numbered through the parts in turn."""

    def __init__(self, parts: Sequence[Part], paired: bool = False, span_rule: SpanRule | None = None) -> None:
        """If `paired`, each record is a chosen sample and a rejected one."""
        self.parts, self.paired, self.span_rule, self._epoch = parts, paired, span_rule, 1
        contents = json.dumps([(part.store.digest, part.weight) for part in parts])
        self.digest = hashlib.sha256(contents.encode()).hexdigest()[:32]
        # Each part's records and samples in the split's order, as indices into its store. The records from one row
        # have the same split index, and keep their order.
        self._record_orders, self._sample_orders = [], []
        lengths, supervised, weights, counts = [], [], [], []
        self.is_weighted = any(part.store.is_weighted for part in parts)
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
        """Of each sample's supervised tokens, before any spans are drawn."""
        self._first_samples = np.concatenate([[0], np.cumsum(np.concatenate(counts), dtype=np.int64)])
        self._part_records: list[int] = np.cumsum([0, *map(len, counts)]).tolist()
        self._part_samples: list[int] = np.cumsum([0, *map(len, lengths)]).tolist()
        self.record_lengths = np.add.reduceat(self.lengths, self._first_samples[:-1])

    def __reduce__(self) -> tuple[Any, ...]:
        return Corpus, (self.parts, self.paired, self.span_rule)

    def in_epoch(self, epoch: int) -> "Corpus":
        """The same records, with the random spans of this epoch."""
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
        """The stop tokens that are trained."""
        return sorted({stop for part in self.parts for stop in part.store.stop_ids})

    def samples_of(self, record: int) -> range:
        return range(self._first_samples[record], self._first_samples[record + 1])

    def sample(self, index: int) -> Sample:
        number = bisect.bisect_right(self._part_samples, index) - 1
        sample = self.parts[number].store.sample(self._sample_orders[number][index - self._part_samples[number]])
        return sample if self.span_rule is None else self.span_rule(sample, self._epoch)

    def count_supervised(self, samples: Sequence[int]) -> int:
        """`supervised` counts a sample's tokens before any spans are drawn."""
        if self.span_rule is None:
            return int(self.supervised[list(samples)].sum())
        return sum(int(np.count_nonzero(self.sample(index).supervised)) for index in samples)

    def total_weight(self, samples: Sequence[int]) -> float:
        """Of the supervised tokens. Without weights, that is their number."""
        if self.span_rule is None:
            return float(self.total_weights[list(samples)].sum())
        return sum(self.sample(index).total_weight for index in samples)

    def source_index(self, record: int) -> int:
        """The 0-based place of a record's row in its source."""
        part, at = self.locate(record)
        return int(part.store.arrays["source_indices"][at])

    def records_where(self, array: str, value: int) -> list[int]:
        """Those with this value in one of the stores' arrays for records."""
        values = (part.store.arrays[array][order] for part, order in zip(self.parts, self._record_orders, strict=True))
        return np.flatnonzero(np.concatenate(list(values)) == value).tolist()

    def locate(self, record: int) -> tuple[Part, int]:
        """A record's part, and its index in that part's store."""
        number = bisect.bisect_right(self._part_records, record) - 1
        return self.parts[number], int(self._record_orders[number][record - self._part_records[number]])

    def origin(self, record: int) -> str:
        part, at = self.locate(record)
        return f"{part.files[part.store.arrays['files'][at]]}:{part.store.arrays['lines'][at]}"

    def shares(self) -> list[int]:
        """How many records an epoch takes from each part."""
        weights = [part.weight for part in self.parts if part.weight is not None]
        if not weights:
            return np.diff(self._part_records).tolist()
        return [max(round(len(self) * weight / sum(weights)), 1) for weight in weights]

    def epoch_records(self, epoch: int) -> NDArray[np.int64]:
        """An epoch's records before any shuffle. Epochs count from 1.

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
