"""A name in `dataset.columns.*` that no record has is a mistake, even where the column is optional."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from app.config import DatasetConfig, DatasetKind
from app.data.fields import BARE_WEIGHT
from app.data.record import BadRecord
from app.data.sources.fields import Fields, column_list, find_column
from app.data.sources.rows import Row
from app.data.sources.transform import RowTransform
from app.messages import UserError, warn

# Only these columns need the check: a record that lacks any other is refused when it is read.
_OPTIONAL = ("system", "tools", "input", "weight")
_LISTED = 20


def require_named_columns(sources: Sequence[tuple[DatasetConfig, Iterable[Row]]]) -> None:
    """Read rows only until each column is seen. In a blend, where names are inherited, one source with it is enough."""
    wanted = [{(key, name) for key in _OPTIONAL if (name := getattr(config.columns, key))} for config, _ in sources]
    missing, seen = set().union(*wanted), dict[str, None]()
    for own, (config, rows) in zip(wanted, sources, strict=True):
        for fields in _records(config, rows) if own & missing else ():
            missing -= {(key, name) for key, name in own if find_column(fields, name) is not None}
            if not own & missing:
                break
            if len(seen) < _LISTED:
                seen |= dict.fromkeys(column_list(fields, nested=any("." in name for _, name in missing)))
    if seen and ("weight", BARE_WEIGHT) in missing:  # this name only says how to read the column wherever it occurs
        missing.remove(("weight", BARE_WEIGHT))
        warn("No record has a `weight` column, so dataset.columns.weight=weight has no effect.")
    if missing and seen:  # with no readable record at all, tokenizing says why
        key, name = min(missing)
        close = difflib.get_close_matches(name, seen, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"The columns are: {', '.join(seen):.200}."
        raise UserError(f"dataset.columns.{key} is {name}, and no record has such a column. {hint}")


def _records(config: DatasetConfig, rows: Iterable[Row]) -> Iterator[Fields]:
    transform = RowTransform(config.transform)
    for row in rows:
        with suppress(BadRecord):
            for fields in transform(row.fields()):
                request = fields.get("input") if config.kind is DatasetKind.preference else None
                yield fields | request if isinstance(request, dict) else fields
