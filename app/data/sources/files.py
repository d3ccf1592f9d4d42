"""Rows from local files. JSON goes through a JSON library alone: `load_dataset("json")` alters values."""

import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple, TextIO

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq

from app.data.record import BadRecord, Text
from app.data.sources.delimited import DELIMITERS, delimited_rows
from app.data.sources.rows import JSON, MAX_CHARACTERS, TOO_DEEP, TOO_LARGE, Row, table_row
from app.messages import UserError, first_line

FORMATS = (".jsonl", ".ndjson", ".json", *DELIMITERS, ".parquet")
PLAIN_TEXT = (".txt", ".text")
# A file of plain text is one document, which is read in blocks of about this many characters.
_BLOCK_CHARACTERS = 2**16

_SPACE = re.compile(r"\s*")


class FilePosition(NamedTuple):
    """Between two rows."""

    rows: int = 0
    line: int = 0
    offset: int = 0
    """What `tell` gave there, in a file of lines. Other files are read again from their start."""


class Unreadable(UserError):
    """A file is gone, cut short or out of reach, whatever its records hold."""


def file_format(name: str) -> str | None:
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    return suffix if suffix in (*FORMATS, *PLAIN_TEXT) else None


def read_rows(path: Path, name: str, delimiter: str | None) -> Iterator[Row]:
    """`name` is what the user calls the file, and says its format."""
    return (row for row, _ in read_from(str(path), name, delimiter, None))


def read_from(
    location: str, name: str, delimiter: str | None, start: FilePosition | None
) -> Iterator[tuple[Row, FilePosition]]:
    """The rows of a path or URL after `start`, each with the position after it. Offsets need a `start`."""
    suffix, at = file_format(name), start or FilePosition()
    if suffix is None:
        known = ", ".join((*FORMATS, *PLAIN_TEXT))
        raise UserError(f"{name}: unknown file type. Known are {known}, and .gz of the text ones.")
    if delimiter is not None and suffix not in DELIMITERS:
        raise UserError(f"dataset.delimiter is for CSV, which {name} is not. Add dataset.delimiter=null.")
    try:
        with fsspec.open(location) if "://" in location else open(location, "rb") as raw:
            if suffix == ".parquet":
                yield from ((row, FilePosition(row.line)) for row in _parquet(raw, at.rows))
                return
            file = io.TextIOWrapper(gzip.GzipFile(fileobj=raw) if name.lower().endswith(".gz") else raw, "utf-8-sig")
            if suffix in DELIMITERS or suffix == ".json":
                rows = (
                    _json_values(file.read(), name)
                    if suffix == ".json"
                    else delimited_rows(file, name, delimiter or DELIMITERS[suffix])
                )
                yield from itertools.islice(
                    ((row, FilePosition(count)) for count, row in enumerate(rows, 1)), at.rows, None
                )
                return
            if at.offset:
                file.seek(at.offset)
            if suffix in PLAIN_TEXT:
                yield from _blocks(file, at)
                return
            for count, (row, line) in enumerate(_json_lines(file, name, at.line), start=at.rows + 1):
                yield row, FilePosition(count, line, 0 if start is None else file.tell())
    except UnicodeDecodeError as error:
        byte = error.object[error.start]
        raise UserError(f"{name} is not UTF-8 text (it has the byte 0x{byte:02x}). Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
        raise Unreadable(f"Could not read {name}: {first_line(error)}") from None
    except Exception as error:
        if "://" not in location or isinstance(error, UserError):
            raise
        # The errors of HTTP clients, such as httpx, have no base in common with OSError or with each other.
        raise Unreadable(f"Could not read {name}: {type(error).__name__}: {first_line(error)}") from None


def _json_lines(file: TextIO, name: str, before: int) -> Iterator[tuple[Row, int]]:
    """Each row with the number of lines read so far."""
    first = not before
    for number, line in enumerate(iter(lambda: file.readline(MAX_CHARACTERS + 1), ""), start=before + 1):
        if len(line.rstrip("\n")) > MAX_CHARACTERS:
            while line and not line.endswith("\n"):
                line = file.readline(MAX_CHARACTERS)
            yield Row(number, BadRecord(TOO_LARGE)), number
        elif line.strip():
            if first and (line.strip() == "{" or line.lstrip().startswith("[")):
                raise UserError(f"{name}:{number}: this is not one JSON object a line. Name the file .json.")
            first = False
            yield Row(number, line.strip(), is_json_text=True), number


def _blocks(file: TextIO, at: FilePosition) -> Iterator[tuple[Row, FilePosition]]:
    """A block ends with a line, unless that is as long again."""

    def read() -> str:
        return file.read(_BLOCK_CHARACTERS) + file.readline(_BLOCK_CHARACTERS)

    opens, text = not at.offset, read()
    while text:
        after = FilePosition(at.rows + 1, at.line + text.count("\n"), file.tell())
        following = read()  # rather than a peek: a seek backwards decompresses a .gz file again from its start
        yield Row(at.line + 1, {"text": Text(text, opens, closes=not following)}), after
        opens, text, at = False, following, after


def _json_values(text: str, name: str) -> Iterator[Row]:
    """An array of records, or records one after another. Decoded one at a time, to know each one's line."""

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
            yield Row(line, BadRecord(TOO_LARGE) if end - at > MAX_CHARACTERS else value)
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


def _parquet(raw: IO[bytes], skipped: int) -> Iterator[Row]:
    file, number = pq.ParquetFile(raw), 0
    for group in range(file.num_row_groups):
        if number + (size := file.metadata.row_group(group).num_rows) <= skipped:
            number += size
            continue
        for batch in file.iter_batches(batch_size=1024, row_groups=[group]):
            for row in batch.to_pylist():
                if (number := number + 1) > skipped:
                    yield table_row(number, row)
