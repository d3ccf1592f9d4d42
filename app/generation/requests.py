"""This module reads the rows of any record format as requests. A row's last answer, if it has one, is taken off."""

import base64
import io
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from app.config import DatasetConfig, DatasetKind
from app.config.prompt_template import template_parts
from app.data.formats import RecordReader
from app.data.formats.columns import column_names, has_column, optional
from app.data.formats.writing import inline_text
from app.data.images.files import ImageFile, ImageFinder
from app.data.issues import DataIssue, IssueCounts, Issues
from app.data.named_columns import require_named_columns
from app.data.prepare import open_rows
from app.data.record import (
    BadRecord,
    Completion,
    Conversation,
    Group,
    ImageSource,
    Message,
    NeedsSetting,
    Pair,
    Record,
    Text,
    Tokens,
)
from app.data.sources.fields import Fields, Tracked, find
from app.data.sources.selection import RowSelector
from app.data.sources.transform import RowTransform
from app.generation.base import Request
from app.generation.encoding import PromptEncoder
from app.generation.prompts import without_pixels
from app.messages import UserError

# These issues concern a prompt. The others are about what would be trained.
PROMPT_ISSUES = {
    *(DataIssue.EMPTY_PROMPT, DataIssue.ESCAPED, DataIssue.ESCAPED_MEDIA, DataIssue.FIRST_FRAME),
    *(DataIssue.LOST_SYSTEM, DataIssue.LOST_USER, DataIssue.LOST_TOOLS, DataIssue.LOST_RESULTS),
    *(DataIssue.LOST_CONTEXT_CALLS, DataIssue.MESSAGES_AS_TEXT, DataIssue.TOOLS_TWICE),
}


class RequestReader:
    """A reader serves the rows of one source, whose files are `names`."""

    def __init__(self, config: DatasetConfig, names: Sequence[str] = (), reads_images: bool = True) -> None:
        self._config = config
        self._finder = ImageFinder(config, names)
        self._own = RecordReader(config, reads_images)
        self._chat = RecordReader(replace(config, kind=DatasetKind.chat, _target_=None), reads_images)
        as_chat = config.as_chat or config.kind is DatasetKind.chat
        prompted = replace(config, kind=DatasetKind.prompt_completion, as_chat=as_chat, _target_=None)
        self._prompted = RecordReader(prompted, reads_images)

    def __call__(self, fields: Fields, file: int = 0) -> Request:
        row, whole = self._read(fields)
        record, expected = _without_answer(whole)
        files: tuple[ImageFile, ...] = ()
        if isinstance(record, Conversation) and record.images:
            files = tuple(self._finder.find(source, file) for source in record.images)
            self._finder.take_stamps()  # they would add up over the records
            record = replace(record, images=tuple(map(_portable, record.images, files)))

        used = row.read - {find(row, name) for name in template_columns(self._config)}
        if expected and self._config.kind in (DatasetKind.feedback, DatasetKind.labelled):  # it judges the old answer
            used.add(find(row, *column_names("label", self._config)) or "")
        return Request(
            record,
            image_files=files,
            expected=expected,
            expected_text=None if expected is None else inline_text(expected, self._config.markers),
            row=without_pixels(dict(fields.items())),
            other_columns={name: value for name, value in fields.items() if name not in used},
        )

    def _read(self, fields: Fields) -> tuple[Tracked, Record]:
        """Read the row in its own format. Failing that, read a row that lacks the format's answer as a prompt."""
        config, kind = self._config, self._config.kind
        row = Tracked(fields)
        try:
            return row, self._own(row)
        except BadRecord:
            is_pair = kind is DatasetKind.preference and has_column(fields, "chosen", config)
            is_chat = optional(fields, "messages", config) is not None
            if config._target_ is not None or is_pair or (is_chat and kind is DatasetKind.chat):
                raise
            if kind is DatasetKind.alpaca:
                read, answer = self._own, "output"
            elif has_column(fields, "prompt", config):
                read, answer = self._prompted, "completion"
            elif is_chat:
                read, answer = self._chat, None
            else:
                raise
        row = Tracked(fields)
        if answer is not None and optional(fields, answer, config) is None:
            row[column_names(answer, config)[0]] = ""
        return row, read(row)


def read_requests(
    config: DatasetConfig, counts: IssueCounts, encode: PromptEncoder | None, reads_images: bool
) -> Iterator[Request]:
    """Yield the requests of one source in the order of its files, one row at a time."""
    source = open_rows(config)
    require_named_columns([(config, (row for _, row in source.rows()))])
    selector = RowSelector(config, source.names)
    transform = RowTransform(config.transform)
    read = RequestReader(config, source.names, reads_images)
    for file, row in source.rows(np.sort(selector.choose(source, counts))):
        origin = selector.origin(file, row)
        issues = Issues()
        try:
            requests = [replace(read(fields, file), origin=origin) for fields in transform(row.fields())]
            requests = [encode(request, issues) if encode else request for request in requests]
        except NeedsSetting as error:
            raise UserError(f"{origin}: {error}.") from None
        except BadRecord as error:
            selector.reject(file, row, error, counts)
            continue
        counts.add(DataIssue.TRANSFORMED_AWAY.name, not requests, origin)
        for issue in filter(PROMPT_ISSUES.__contains__, issues):
            counts.add(issue.name, bool(issues[issue]), origin)
        if row.warning is not None:
            counts.add(row.warning.name, 1, origin)
        yield from requests


def template_columns(config: DatasetConfig) -> set[str]:
    return {name for _, name in template_parts(config.prompt_template) if name} if config.prompt_template else set()


def data_url(content: bytes) -> str:
    kind = Image.open(io.BytesIO(content)).get_format_mimetype()
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _portable(source: ImageSource, found: ImageFile) -> str:
    """Name an image so that a file in any folder can refer to it."""
    if isinstance(source, bytes):
        return data_url(source)
    return source if source.lower().startswith(("data:", "http://", "https://")) else str(Path(found.path).absolute())


def _without_answer(record: Record) -> tuple[Conversation | Completion, Message | None]:
    """Return the prompt and the last answer. A pair gives its chosen side, and a text is a prompt to continue."""
    if isinstance(record, Group | Pair):
        record = record.members[0]
    if isinstance(record, Tokens):
        raise UserError("These records are tokenized already, so their prompts are not known. Use their text.")
    if isinstance(record, Text):
        record = Completion(record.text, "")
    if isinstance(record, Completion):
        answer = Message("assistant", record.completion)
        record = Completion(record.prompt, "")
    elif record.messages and record.messages[-1].role == "assistant":
        answer = record.messages[-1]
        record = replace(record, messages=record.messages[:-1])
    else:
        answer = Message("assistant")
    if not (record.prompt if isinstance(record, Completion) else record.messages):
        raise BadRecord("the record has no prompt")
    return record, answer if answer.content or answer.tool_calls else None
