"""A hub data set's card can say how its files are read. Each of its options is honoured or refused by name."""

import codecs
import csv
from dataclasses import dataclass, field, fields
from typing import Any

from app.messages import UserError

# These options name the files, tune the loader's speed, or turn text into other types, which our readers never do.
_WITHOUT_EFFECT = {
    *("name", "version", "description", "data_dir", "data_files", "features"),
    *("chunksize", "block_size", "batch_size", "use_threads", "engine", "memory_map", "verbose"),
    *("true_values", "false_values", "na_values", "keep_default_na", "na_filter", "thousands", "decimal"),
    *("float_precision", "date_format", "on_mixed_types", "newlines_in_values", "keep_linebreaks"),
    # A row or a file that these would pass over stops the run instead, and the error names the setting that skips it.
    *("on_bad_lines", "error_bad_lines", "warn_bad_lines", "on_bad_files", "encoding_errors", "skip_blank_lines"),
}
_DIALECT = ("quotechar", "quoting", "escapechar", "doublequote", "skipinitialspace")


@dataclass(frozen=True)
class CardOptions:
    """With the defaults, a file is read as any local file is."""

    encoding: str = "utf-8-sig"
    columns: list[str] | None = None
    """Only these columns of a table are kept."""
    delimiter: str | None = None
    dialect: dict[str, Any] = field(default_factory=dict)
    """These are further arguments of `csv.reader`."""
    skipped_rows: int = 0
    """This many rows at the start of a CSV file are left out."""
    names: list[str] | None = None
    """If the card names a CSV file's columns, every row that is not skipped is a record."""
    json_field: str | None = None
    """The records are the list under this key of a JSON file."""
    filters: list[Any] | None = None
    """A Parquet file's rows must pass these, which have the form of `pyarrow.parquet.read_table`."""

    def kept(self, row: dict[str, Any]) -> dict[str, Any]:
        return row if self.columns is None else {key: value for key, value in row.items() if key in self.columns}


NO_CARD = CardOptions()


def card_options(name: str, config: Any) -> CardOptions:
    """Convert the config of a `datasets` builder for CSV, JSON, Parquet or text files."""
    given = {
        option.name: value
        for option in fields(config)
        if option.name not in _WITHOUT_EFFECT and (value := getattr(config, option.name)) != option.default
    }
    for alias in ("delimiter", "column_names"):  # the config has copied these to `sep` and `names`
        given.pop(alias, None)
    if given.get("sample_by") == "document":
        del given["sample_by"]
    if given.get("index_col") is False:
        del given["index_col"]

    def take(key: str, is_valid: bool, default: Any = None) -> Any:
        return given.pop(key, default) if is_valid else default

    names = take("names", _is_names(given.get("names")))
    skipped = take("skiprows", type(given.get("skiprows")) is int, 0)
    if type(given.get("header")) is int:  # the rows above the header are left out, and it too if the card has names
        skipped += given.pop("header") + (names is not None)
    elif names is not None and given.get("header") is None:
        given.pop("header", None)
    encoding = take("encoding", _codec(given.get("encoding")) is not None, "utf-8")
    options = CardOptions(
        encoding=NO_CARD.encoding if _codec(encoding) == "utf-8" else encoding,
        columns=take("columns", _is_names(given.get("columns"))) or take("usecols", _is_names(given.get("usecols"))),
        delimiter=take("sep", isinstance(given.get("sep"), str) and len(given["sep"]) == 1),
        dialect={key: given.pop(key) for key in _DIALECT if key in given and _is_dialect(key, given[key])},
        skipped_rows=skipped,
        names=names,
        json_field=take("field", isinstance(given.get("field"), str)),
        filters=take("filters", isinstance(given.get("filters"), list)),
    )
    if given:
        key = min(given)
        raise UserError(
            f"The card of {name} reads its files with `{key}: {given[key]!r:.60}`, which Spanloom cannot do. "
            "Load it with `datasets`, save it with `save_to_disk`, and set dataset.path to that folder."
        )
    return options


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_dialect(key: str, value: Any) -> bool:
    try:
        csv.reader([], **{key: value})
    except (TypeError, ValueError):
        return False
    return (key, value) != ("quoting", csv.QUOTE_NONNUMERIC)  # that one would turn cells into numbers


def _codec(encoding: Any) -> str | None:
    try:
        return codecs.lookup(encoding).name
    except (LookupError, TypeError):
        return None
