"""This module selects which of a source's rows are used. Stored data and streams go through the same filter."""

from collections.abc import Iterable, Sequence

import numpy as np

from app.config import DatasetConfig
from app.config.splits import Split
from app.data.issues import DataIssue, IssueCounts
from app.data.record import BadRecord, MisshapenFile, NotARecord
from app.data.sources.filters import RowFilter
from app.data.sources.locate import Indices, Source
from app.data.sources.rows import Row
from app.messages import UserError


class RowSelector:
    """A selector applies `dataset.filter` and `dataset.skip_bad_records`. `names` are the source's files."""

    def __init__(self, config: DatasetConfig, names: Sequence[str]) -> None:
        self._config, self._names = config, names
        self._filter = None if config.filter is None else RowFilter(config.filter)

    def origin(self, file: int, row: Row) -> str:
        return f"{self._names[file]}:{row.line}"

    def keeps(self, file: int, row: Row, counts: IssueCounts) -> bool:
        if self._filter is None:
            return True
        try:
            kept = self._filter.keeps(row.fields())
        except BadRecord as error:
            self.reject(file, row, error, counts)
            return False
        counts.add(DataIssue.FILTERED.name, not kept, self.origin(file, row))
        return kept

    def reject(self, file: int, row: Row, error: BadRecord, counts: IssueCounts) -> None:
        """Count a bad record if it may be skipped, and otherwise raise an error that gives its location."""
        origin = self.origin(file, row)
        if isinstance(error, NotARecord):
            counts.add(error.issue.name, 1, origin)
        elif self._config.skip_bad_records:
            counts.add(DataIssue.BAD_RECORD.name, 1, f"{origin}: {error}")
        else:
            skip_hint = "\nTo skip bad records, add dataset.skip_bad_records=true."
            fix = "" if isinstance(error, MisshapenFile) else skip_hint
            raise UserError(f"{origin}: {str(error).rstrip('.')}.{fix}") from None

    def choose(self, source: Source, counts: IssueCounts) -> Indices:
        """Return the indices of a stored split's rows, in split order: filtered, shuffled, sliced and capped."""
        config = self._config
        if self._filter is None:
            kept = np.arange(source.count())
        else:
            kept = np.flatnonzero(bytearray(self.keeps(file, row, counts) for file, row in source.rows()))
            self._require_columns("no record has")
        chosen = kept[Split.parse(config.split_or_train).select(len(kept), config.shuffle_seed)]
        if not len(chosen):
            which = " that pass dataset.filter" if config.filter else ""
            raise UserError(
                f"The split {config.split_or_train} of {config.path} is empty: there are {len(kept):,} records{which}."
            )
        counts.add(DataIssue.CAPPED.name, len(chosen) - len(chosen[: config.max_records]))
        return chosen[: config.max_records]

    def find_columns(self, rows: Iterable[tuple[int, Row]]) -> None:
        """Read a stream's first rows until each column that the filter names has been seen."""
        if self._filter is None:
            return
        count = 0
        for file, row in rows:
            self.keeps(file, row, IssueCounts())
            count += 1
            if not self._filter.unseen_columns:
                return
        self._require_columns(f"none of the stream's first {count:,} records has")

    def _require_columns(self, absence: str) -> None:
        if self._filter is not None and self._filter.unseen_columns:
            hint = " The filter sees the rows before dataset.transform." if self._config.transform else ""
            raise UserError(
                f"dataset.filter names the column `{min(self._filter.unseen_columns)}`, which {absence}.{hint}"
            )
