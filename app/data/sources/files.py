"""This module reads rows from files, and parses JSON itself because `load_dataset("json")` alters values."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple, TextIO

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq

from app.data.record import BadRecord, Text
from app.data.sources.card import NO_CARD, CardOptions
from app.data.sources.delimited import DELIMITERS, delimited_rows
from app.data.sources.rows import JSON, MAX_CHARACTERS, TOO_DEEP, TOO_LARGE, Row, rows_at_once, table_row
from app.messages import UserError, first_line

FORMATS = (".jsonl", ".ndjson", ".json", *DELIMITERS, ".parquet")
PLAIN_TEXT = (".txt", ".text")
# A file of plain text is one document, which is read in blocks of about this many characters.
_BLOCK_CHARACTERS = 2**16

_SPREADSHEETS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
_ARCHIVES = (".zip", ".tar", ".tgz", ".7z", ".zst", ".zstd", ".bz2", ".xz", ".lz4")
_SPACE = re.compile(r"\s*")


class FilePosition(NamedTuple):
    """A position lies between two rows, and counts the rows and lines before it."""

    rows: int = 0
    line: int = 0
    offset: int = 0
    """A line-based file resumes at this result of `tell`. Other files are read again from their start."""


class Unreadable(UserError):
    """A file is gone, cut short or out of reach, whatever its records hold."""


def file_format(name: str) -> str | None:
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    return suffix if suffix in (*FORMATS, *PLAIN_TEXT) else None


def read_rows(path: Path, name: str, delimiter: str | None, card: CardOptions = NO_CARD) -> Iterator[Row]:
    """Read a file's rows. `name` is what the user calls the file, and its suffix gives the format."""
    return (row for row, _ in read_from(str(path), name, delimiter, None, card))


def read_from(
    location: str, name: str, delimiter: str | None, start: FilePosition | None, card: CardOptions = NO_CARD
) -> Iterator[tuple[Row, FilePosition]]:
    """Yield the rows of a path or URL after `start`, each with the position after it. Offsets need a `start`."""
    suffix, at = file_format(name), start or FilePosition()
    if suffix is None:
        known = ", ".join((*FORMATS, *PLAIN_TEXT))
        raise UserError(
            f"{name}: unknown file type. {_conversion(location)} Known are {known}, and .gz of the text ones."
        )
    if delimiter is not None and suffix not in DELIMITERS:
        raise UserError(f"dataset.delimiter is for CSV, which {name} is not. Add dataset.delimiter=null.")
    try:
        with fsspec.open(location) if "://" in location else open(location, "rb") as raw:
            if suffix == ".parquet":
                yield from ((row, FilePosition(row.line)) for row in _parquet(raw, at.rows, card))
                return
            file = io.TextIOWrapper(gzip.GzipFile(fileobj=raw) if name.lower().endswith(".gz") else raw, card.encoding)
            if suffix in DELIMITERS or suffix == ".json" or card.json_field is not None:
                if suffix in DELIMITERS:
                    rows = delimited_rows(file, name, delimiter or card.delimiter or DELIMITERS[suffix], card)
                elif card.json_field is None:
                    rows = _json_values(file.read(), name)
                else:
                    rows = _in_field(file.read(), name, card.json_field)
                yield from ((row, FilePosition(count)) for count, row in enumerate(rows, 1) if count > at.rows)
                return
            if at.offset:
                file.seek(at.offset)
            if suffix in PLAIN_TEXT:
                yield from _blocks(file, at)
                return
            for count, row in enumerate(_json_lines(file, name, at.line), start=at.rows + 1):
                yield row, FilePosition(count, row.line, 0 if start is None else file.tell())
    except UnicodeDecodeError as error:
        byte = error.object[error.start]
        encoding = "UTF-8" if card.encoding == NO_CARD.encoding else card.encoding
        raise UserError(
            f"{name} is not {encoding} text (it has the byte 0x{byte:02x}). Save it as {encoding}."
        ) from None
    except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
        raise Unreadable(f"Could not read {name}: {first_line(error)}") from None
    except Exception as error:
        if "://" not in location or isinstance(error, UserError):
            raise
        # The errors of HTTP clients, such as httpx, have no base in common with OSError or with each other.
        raise Unreadable(f"Could not read {name}: {type(error).__name__}: {first_line(error)}") from None


def _conversion(location: str) -> str:
    """Say how to make a readable file of one whose suffix is unknown, from that suffix or else from its first bytes."""
    suffix = Path(location).suffix.lower()
    if suffix in _SPREADSHEETS:
        return "Save the sheet as CSV, in UTF-8."
    if suffix in _ARCHIVES:
        return "Unpack it first."
    if suffix == ".arrow":
        return "If `save_to_disk` wrote it, set dataset.path to its folder. Otherwise save it as Parquet."
    opening = b""
    with suppress(OSError, EOFError, zlib.error), (gzip.open if suffix == ".gz" else open)(location, "rb") as file:
        opening = file.read(1024).removeprefix(codecs.BOM_UTF8).lstrip()
    if opening.startswith((b"{", b"[")):
        return f"It looks like JSON, so rename it to end in .json{'.gz' if suffix == '.gz' else ''}."
    if opening.startswith(b"PAR1"):
        return "It looks like Parquet, so rename it to end in .parquet."
    return "Rename it if it holds a known type, and otherwise convert it."


def _json_lines(file: TextIO, name: str, before: int) -> Iterator[Row]:
    first = not before
    for number, line in enumerate(iter(lambda: file.readline(MAX_CHARACTERS + 1), ""), start=before + 1):
        if len(line.rstrip("\n")) > MAX_CHARACTERS:
            while line and not line.endswith("\n"):
                line = file.readline(MAX_CHARACTERS)
            yield Row(number, BadRecord(TOO_LARGE))
        elif line.strip():
            if first and (line.strip() == "{" or line.lstrip().startswith("[")):
                raise UserError(f"{name}:{number}: this is not one JSON object a line. Name the file .json.")
            first = False
            yield Row(number, line.strip(), is_json_text=True, size=len(line))


def _blocks(file: TextIO, at: FilePosition) -> Iterator[tuple[Row, FilePosition]]:
    """Yield a text file in blocks. Each runs on to the end of a line, unless that would more than double it."""

    def read() -> str:
        return file.read(_BLOCK_CHARACTERS) + file.readline(_BLOCK_CHARACTERS)

    opens, text = not at.offset, read()
    while text:
        after = FilePosition(at.rows + 1, at.line + text.count("\n"), file.tell())
        following = read()  # rather than a peek: a seek backwards decompresses a .gz file again from its start
        yield Row(at.line + 1, {"text": Text(text, opens, closes=not following)}), after
        opens, text, at = False, following, after


def _json_values(text: str, name: str, limit: int = MAX_CHARACTERS) -> Iterator[Row]:
    """Yield the records of a JSON array, or of consecutive JSON values, decoding each apart to know its line."""

    def skip(at: int) -> int:
        return _SPACE.match(text, at).end()  # type: ignore[union-attr]

    at, line, counted = skip(0), 1, 0
    in_array = text.startswith("[", at)
    if in_array:
        at = skip(at + 1)
    try:
        while not text.startswith("]", at) if in_array else at < len(text):
            line, counted = line + text.count("\n", counted, at), at
            value, end = JSON.raw_decode(text, at)
            yield Row(line, BadRecord(TOO_LARGE) if end - at > limit else value)
            at = skip(end)
            if in_array and text.startswith(",", at):
                at = skip(at + 1)
            elif in_array and not text.startswith("]", at):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
        if in_array and skip(at + 1) < len(text):
            raise json.JSONDecodeError("Extra data", text, skip(at + 1))
    except json.JSONDecodeError as error:
        raise UserError(f"{name}:{error.lineno}: not valid JSON: {error.msg} at column {error.colno}.") from None
    except (RecursionError, ValueError) as error:
        raise UserError(f"{name}:{line}: {TOO_DEEP if isinstance(error, RecursionError) else error}.") from None


def _in_field(text: str, name: str, field: str) -> Iterator[Row]:
    """Yield the records that a JSON object lists under one key. A record's "line" is its number in that list."""
    for value in _json_values(text, name, limit=len(text)):
        records = value.payload.get(field) if isinstance(value.payload, dict) else None
        if not isinstance(records, list):
            raise UserError(f"{name}: the data set's card takes the records from `{field}`, which holds no list.")
        for number, record in enumerate(records, start=1):
            yield Row(number, record if isinstance(record, dict) else {"text": record})  # as `datasets` names it


def _parquet(raw: IO[bytes], skipped: int, card: CardOptions) -> Iterator[Row]:
    """Rows are numbered after the card's filters, so with those no row group can be passed over unread."""
    file = pq.ParquetFile(raw, buffer_size=2**20, pre_buffer=False)  # by default, a whole row group is read at once
    passes = pq.filters_to_expression(card.filters) if card.filters else None
    number = 0
    for group in range(file.num_row_groups):
        size = file.metadata.row_group(group).num_rows
        if passes is None and number + size <= skipped:
            number += size
            continue
        batch_size = rows_at_once(file.metadata.row_group(group).total_byte_size, size)
        for batch in file.iter_batches(batch_size, row_groups=[group]):
            table = pa.Table.from_batches([batch])
            for row in (table if passes is None else table.filter(passes)).to_pylist():
                if (number := number + 1) > skipped:
                    yield table_row(number, card.kept(row))
