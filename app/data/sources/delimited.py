"""This module reads rows from CSV and TSV files."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple, TextIO

from app.data.issues import DataIssue
from app.data.record import BadRecord, NotARecord
from app.data.sources.card import CardOptions
from app.data.sources.rows import MAX_CHARACTERS, Row
from app.messages import UserError

DELIMITERS = {".csv": ",", ".tsv": "\t"}
_DELIMITER_NAMES = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_COLUMN_NAME = re.compile(r"\s*[^\W\d][\w.-]*( [\w.-]+)?\s*")
_TITLE_ROWS = 5


class _Cells(NamedTuple):
    line: int
    cells: list[str]


def delimited_rows(file: TextIO, name: str, delimiter: str, card: CardOptions) -> Iterator[Row]:
    rows = _filled_rows(file, name, delimiter, card)
    named_by = "the first" if card.names is None else "the data set's card"
    if card.names is not None:
        header = card.names
        is_spaced = False
    elif (first := next(rows, None)) is None:
        return
    else:
        header = _header(first.cells, f"{name}:{first.line}", delimiter)
        is_spaced = _is_spaced(first.cells)
        if sum(map(bool, header)) == 1:
            ahead = list(itertools.islice(rows, _TITLE_ROWS))
            _refuse_title(first, ahead, name)
            rows = itertools.chain(ahead, rows)
    for line, cells in rows:
        if len(cells) != len(header):
            problem = f"the row has {len(cells)} cells, and {named_by}, which names the columns, has {len(header)}"
            yield Row(line, BadRecord(problem))
        elif all(cell.lstrip("\ufeff").strip() == column for cell, column in zip(cells, header, strict=True)):
            yield Row(line, NotARecord(DataIssue.REPEATED_HEADER))  # as where files were joined end to end
        else:
            warning = DataIssue.SPACED_CELLS if is_spaced and _is_spaced(cells) else None
            if delimiter == "\t" and _is_several_rows(cells):
                warning = DataIssue.SWALLOWED_ROWS
            yield Row(line, card.kept(dict(zip(header, cells, strict=True))), warning=warning)


def _filled_rows(file: TextIO, name: str, delimiter: str, card: CardOptions) -> Iterator[_Cells]:
    csv.field_size_limit(MAX_CHARACTERS)
    reader = csv.reader(file, delimiter=delimiter, strict=True, **card.dialect)
    line = 1
    try:
        for number, cells in enumerate(reader):
            if number >= card.skipped_rows and any(cell.strip() for cell in cells):
                yield _Cells(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{name}:{line}: not valid CSV: {error}. Check quotes and dataset.delimiter.") from None


def _refuse_title(first: _Cells, ahead: list[_Cells], name: str) -> None:
    """Refuse a file whose first row, which has text in only one cell, looks like a title above the real header."""
    for line, cells in ahead:
        if len(cells) > 1 and all(map(_COLUMN_NAME.fullmatch, cells)):
            raise UserError(
                f"{name}:{first.line}: this looks like a title, and line {line} like the names of the columns. "
                "The names must be in the first row, so remove the lines above them."
            )


def _is_spaced(cells: list[str]) -> bool:
    return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])


def _is_several_rows(cells: list[str]) -> bool:
    """Detect rows that a stray quote has joined. Many programs write TSV unquoted, so an opening quote may be text."""
    lines = "\t".join(cells).split("\n")
    return len(cells) > 1 and len(lines) > 1 and all(line.count("\t") == len(cells) - 1 for line in lines)


def _header(cells: list[str], origin: str, delimiter: str) -> list[str]:
    header = [cell.strip() for cell in cells]
    for other, plural in _DELIMITER_NAMES.items():
        if len(header) == 1 and other != delimiter and other in header[0]:
            raise UserError(f"{origin}: the columns are separated by {plural}. Add \"dataset.delimiter='{other}'\".")
    if repeated := next((name for name in header if name and header.count(name) > 1), None):
        raise UserError(f"{origin}: two columns are named {repeated}. Rename one.")
    return header
