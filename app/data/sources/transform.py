"""`dataset.transform` is the user's function that turns a raw row into one row, several or none."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from app import plugins
from app.data.record import BadRecord, Text
from app.data.sources.fields import Fields, Tracked
from app.data.sources.rows import Row


class RowTransform:
    """Without a configured function, each row passes through unchanged."""

    def __init__(self, spec: str | None) -> None:
        self._function: Callable[[Fields], Any] | None
        self._function, self.source = plugins.load_with_source(spec, "dataset.transform") if spec else (None, "")
        if self._function is not None:
            plugins.require_options(self._function, 1, {}, "dataset.transform")

    def __call__(self, fields: Fields) -> list[Tracked]:
        """Transform one row. A column that the function has read also counts as read in the rows that it returns."""
        if self._function is None:
            return [Tracked(fields)]
        raw = Tracked({name: _plain(value) for name, value in fields.items()})
        try:
            result = self._function(raw)
            # A generator runs only here.
            several = isinstance(result, Iterable) and not isinstance(result, Mapping | str | bytes)
            rows = list(result) if several else [result]
        except Exception as error:
            raise BadRecord(f"dataset.transform raised {plugins.describe_error(error)}") from None
        checked = [_checked(row) for row in rows if row is not None]
        block = fields.get("text")
        tracked = [Tracked(row) for row in (_as_blocks(checked, block) if isinstance(block, Text) else checked)]
        for row in tracked:
            row.read |= raw.read
        return tracked


def _plain(value: Any) -> Any:
    """Convert a value so that the user's function sees only JSON types, whatever the source."""
    if isinstance(value, Text):
        return value.text
    return value.tolist() if isinstance(value, np.ndarray) else value


def _checked(row: Any) -> Fields:
    if not isinstance(row, Mapping) or not all(isinstance(name, str) for name in row):
        raise BadRecord(
            f"dataset.transform returned {row!r:.60}. It must return a dict of named fields, a list of them, or None"
        )
    return Row(0, dict(row)).fields()


def _as_blocks(rows: list[Fields], block: Text) -> list[Fields]:
    """A large .txt file is read in blocks. Its BOS and EOS stay at the start and the end of the file."""
    for number, row in enumerate(rows, start=1):
        if isinstance(text := row.get("text"), str):
            row["text"] = Text(text, opens=block.opens or number > 1, closes=block.closes or number < len(rows))
    return rows
