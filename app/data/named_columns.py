"""A name in `dataset.columns.*` that no record has is a mistake, even where the column is optional."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from app.config import DatasetConfig, DatasetKind
from app.data.record import BadRecord
from app.data.sources.fields import find
from app.data.sources.rows import Row
from app.data.sources.transform import RowTransform
from app.messages import UserError

# A record that lacks any other is refused when it is read.
_OPTIONAL = ("system", "tools", "input")
_LISTED = 20


def require_named_columns(sources: Sequence[tuple[DatasetConfig, Iterable[Row]]]) -> None:
    """Reads the rows only until each column has been seen. The sources of a blend may inherit a name that one needs."""
    wanted = [{(key, name) for key in _OPTIONAL if (name := getattr(config.columns, key))} for config, _ in sources]
    missing, seen = set().union(*wanted), dict[str, None]()
    for own, (config, rows) in zip(wanted, sources, strict=True):
        for fields in _records(config, rows) if own & missing else ():
            missing -= {(key, name) for key, name in own if find(fields, name) is not None}
            if not own & missing:
                break
            if len(seen) < _LISTED:
                seen |= dict.fromkeys(fields)
    if missing and seen:  # with no readable record at all, tokenizing says why
        key, name = min(missing)
        close = difflib.get_close_matches(name, seen, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"The columns are: {', '.join(seen):.200}."
        raise UserError(f"dataset.columns.{key} is {name}, and no record has such a column. {hint}")


def _records(config: DatasetConfig, rows: Iterable[Row]) -> Iterator[dict[str, object]]:
    transform = RowTransform(config.transform)
    for row in rows:
        with suppress(BadRecord):
            for fields in transform(row.fields()):
                request = fields.get("input") if config.kind is DatasetKind.preference else None
                yield fields | request if isinstance(request, dict) else fields
