"""Read where a record's images are: in the parts of its messages, or in a column that fills placeholders in order."""

import io
import itertools
import re
from dataclasses import replace
from typing import Any

from PIL import Image

from app.config import DatasetConfig, DatasetKind
from app.data.issues import DataIssue
from app.data.record import (
    IMAGE_MARK,
    BadRecord,
    Completion,
    Conversation,
    Group,
    ImageSource,
    Message,
    Pair,
    Record,
    image_mark,
)
from app.data.sources.fields import Tracked, as_structure, describe, find, get
from app.messages import first_line

IMAGE_PARTS = ("image", "image_url", "input_image")
IMAGE_KEYS = ("image", "image_url", "inlineData", "inline_data")
PLACEHOLDER = "<image>"
_COLUMNS = ("images", "image")
# An image is under the first of these keys that its object has. Parquet's objects have both `bytes` and `path`.
_HOLDERS = (*IMAGE_KEYS, "source", "bytes", "base64", "data", "url", "path", "value")
_BASE64_HOLDERS = ("bytes", "base64", "data")
_MEDIA_TYPES = ("media_type", "mimeType", "mime_type")
# In base 64, a JPEG, PNG, GIF or WebP file begins like this. No path has so many such characters and no suffix.
_BARE_BASE64 = re.compile(r"(/9j/|iVBORw0KGg|R0lGOD|UklGR)[\w+/\s=-]{40,}")
# LLaVA's form sets a placeholder apart with a line break, which belongs to that form and not to the question.
_SPELT = re.compile(rf"{PLACEHOLDER}\r?\n|\r?\n{PLACEHOLDER}\Z|{PLACEHOLDER}")
_WITH_IMAGES = ("user", "tool")


def read_image_part(part: Tracked) -> str:
    """Note a part's image in the row, and return its mark. A part that names none waits for the row's column."""
    if find(part, "file_id") and get(part, "file_id"):
        raise BadRecord("an image is known only by an API's `file_id`. Give its path or URL")
    source = _source(part, part)
    if source not in part.images:
        part.images.append(source)
    return image_mark(part.images.index(source))


def _source(value: Any, owner: Tracked) -> ImageSource | None:
    if isinstance(value, dict):
        holder = value if isinstance(value, Tracked) else owner.inner(value, "image's key")
        get(holder, "type")
        if find(holder, "detail") and get(dict(holder), "detail") == "auto":
            get(holder, "detail")
        held = {key: inner for key in _HOLDERS if (inner := get(holder, key)) is not None}
        get(holder, "format")
        if str(kind := get(holder, *_MEDIA_TYPES)).startswith(("audio/", "video/", "application/pdf")):
            raise BadRecord(f"it has a part of type '{kind:.40}'; only text and images can be trained")
        if not held:
            return None
        key, inner = next(iter(held.items()))
        if key in _BASE64_HOLDERS and isinstance(inner, str) and not inner.startswith("data:"):
            return f"data:;base64,{inner}"
        return _source(inner, holder)
    if isinstance(value, Image.Image):  # from a dataset.transform
        return _as_png(value)
    if not isinstance(value, str | bytes):
        raise BadRecord(f"an image should be a path, a URL or bytes, and is {describe(value)}")
    if isinstance(value, str) and _BARE_BASE64.fullmatch(value):
        return f"data:;base64,{value}"
    return (value.strip() or None) if isinstance(value, str) else value


def _as_png(image: Image.Image) -> bytes:
    saved = io.BytesIO()
    try:
        (image.convert("RGB") if image.mode in ("CMYK", "YCbCr") else image).save(saved, "PNG", exif=image.getexif())
    except (OSError, ValueError) as error:
        raise BadRecord(f"the Pillow image from dataset.transform cannot be saved: {first_line(error)}") from None
    return saved.getvalue()


def with_images(record: Record, row: Tracked, config: DatasetConfig, any_case: bool) -> Record:
    """Return the record with its images in `Conversation.images`, and with a mark for each in its message.

    Without `any_case`, a column such as `Image` is left unread, so that a model of text can still train on its table.
    """
    columns = tuple((any_case and find(row, name)) or name for name in _COLUMNS)
    if isinstance(record, Pair):
        rejected = ("rejected_images",) if row.get("rejected_images") else columns
        return Pair(_side(record.chosen, row, config, columns), _side(record.rejected, row, config, rejected))
    if isinstance(record, Group):
        return Group(tuple(_side(member, row, config, columns) for member in record.members))
    if isinstance(record, Conversation | Completion):
        return _side(record, row, config, columns)
    if name := next((name for name in _COLUMNS if row.get(name)), None):
        raise BadRecord(
            f"the record has `{name}`, and dataset={config.kind} cannot train on images. Use dataset=chat, or remove "
            "the column in a dataset.transform"
        )
    return record


def _side(
    record: Conversation | Completion, row: Tracked, config: DatasetConfig, columns: tuple[str, ...]
) -> Conversation | Completion:
    name = next((name for name in columns if row.get(name)), None)
    listed = [] if name is None else _listed(row, name)
    if not listed and not row.images:
        return record
    if isinstance(record, Completion):
        raise BadRecord("the record has an image, which needs the chat template. Add dataset.as_chat=true")

    messages = record.messages
    for message in messages:
        if IMAGE_MARK.search(message.reasoning + ("" if message.role in _WITH_IMAGES else message.content)):
            raise BadRecord(
                f"it has an image in a message of the {message.role}. Images can be only in a user's message or a "
                "tool's result. To move or remove it, set dataset.transform"
            )
    if not any(IMAGE_MARK.search(message.content) for message in messages) and not spells_placeholder(record):
        messages = _with_opening_placeholders(messages, len(listed), row, config)
    return _filled(replace(record, messages=messages), listed, name, row.images)


def _listed(row: Tracked, name: str) -> list[ImageSource]:
    value = row[name]
    if isinstance(value, str) and re.match(r"""\s*\[\s*["'{\]]""", value):  # a list in a CSV cell
        value = as_structure(value, f"`{name}`")
    items = value if isinstance(value, list | tuple) else [value]
    sources = [None if item is None else _source(item, row) for item in items]
    if None in sources and any(sources):
        raise BadRecord(f"an entry of `{name}` is empty, or has none of `bytes`, `path` and `url`")
    if None in sources and any(isinstance(item, dict) and any(item.values()) for item in items):
        raise BadRecord(f"`{name}` has none of `bytes`, `path` and `url`")
    return [source for source in sources if source is not None]


def _with_opening_placeholders(
    messages: tuple[Message, ...], count: int, row: Tracked, config: DatasetConfig
) -> tuple[Message, ...]:
    """A table of images, questions and answers has no placeholders, so its images open the first question."""
    first = next((at for at, message in enumerate(messages) if message.role == "user"), None)
    if config.kind is DatasetKind.chat or first is None or not count:
        return messages
    row.issues[DataIssue.IMAGES_FIRST] = 1
    question = replace(messages[first], content=f"{PLACEHOLDER}\n" * count + messages[first].content)
    return (*messages[:first], question, *messages[first + 1 :])


def _filled(
    conversation: Conversation, listed: list[ImageSource], column: str | None, noted: list[ImageSource | None]
) -> Conversation:
    """Number the marks in the conversation's order. The listed images fill its empty parts or else its `<image>`s."""
    messages = conversation.messages

    def in_parts() -> list[ImageSource | None]:
        numbers = [int(number) for message in messages for number in IMAGE_MARK.findall(message.content)]
        if max(numbers, default=-1) >= len(noted):
            raise BadRecord("the text holds U+FDD1, which is not a character")
        return [noted[number] for number in numbers]

    if in_parts() == listed:  # the column only repeats what the parts name
        listed = []
    if listed and None not in in_parts():
        noted = [*noted, None]
        empty = image_mark(len(noted) - 1)
        messages = tuple(
            replace(m, content=_SPELT.sub(empty, m.content)) if m.role in _WITH_IMAGES else m for m in messages
        )
    sources = in_parts()
    if (wanted := sources.count(None)) != len(listed):
        have = f"{len(listed)} image(s) in `{column}`" if listed else "no `images` to fill them"
        raise BadRecord(
            f"its user messages and tool results have {wanted} image placeholder(s), and it has {have}. Each image "
            f"needs one {PLACEHOLDER} in the text, or one part of type image"
        )
    remaining = iter(listed)
    numbers = itertools.count()
    images = tuple(next(remaining) if source is None else source for source in sources)
    messages = tuple(
        replace(m, content=IMAGE_MARK.sub(lambda _: image_mark(next(numbers)), m.content)) for m in messages
    )
    return replace(conversation, messages=messages, images=images)


def spells_placeholder(conversation: Conversation) -> bool:
    return any(PLACEHOLDER in message.content for message in conversation.messages if message.role in _WITH_IMAGES)


def check_unfilled(record: Record, row: Tracked) -> None:
    """In a run with images, `<image>` in a record without any may be a lost image, or else it is text."""
    sides = record.members if isinstance(record, Group | Pair) else [record]
    if any(isinstance(side, Conversation) and not side.images and spells_placeholder(side) for side in sides):
        if name := find(row, *_COLUMNS):
            raise BadRecord(f"it has the placeholder {PLACEHOLDER}, and its `{name}` is empty")
        row.issues[DataIssue.UNFILLED_PLACEHOLDER] = 1


def has_images(record: Record) -> bool:
    sides = record.members if isinstance(record, Group | Pair) else [record]
    return any(isinstance(side, Conversation) and side.images for side in sides)
