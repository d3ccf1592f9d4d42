"""A record is the normal form of a row, whatever format the row came in."""

import re
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from app.data.issues import DataIssue

ImageSource = str | bytes
"""A record names an image by its path or URL, or holds the bytes of its file."""
IMAGE_MARK = re.compile("\ufdd1([0-9]{1,9})\ufdd1")


def image_mark(number: int) -> str:
    """Return what stands in a message's text for `Conversation.images[number]`. U+FDD1 is no character of any text."""
    return f"\ufdd1{number}\ufdd1"


class BadRecord(Exception):
    """One record cannot be used. Whoever catches this adds where the record is."""


class MisshapenFile(BadRecord):
    """The fault is in the whole file, so skipping the record would not help."""


class NotARecord(BadRecord):
    """The row is left out and counted, whatever `dataset.skip_bad_records` says."""

    def __init__(self, issue: DataIssue) -> None:
        super().__init__(issue)
        self.issue = issue


class NeedsSetting(Exception):
    """The record is sound, and a setting must change. This is no `BadRecord`, so skipping those does not hide it."""


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str | None = None


@dataclass(frozen=True)
class Message:
    role: str
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    trained: bool = True
    extra: dict[str, Any] = field(default_factory=dict)
    """Any further fields, such as `name` and `tool_call_id`, reach the chat template unchanged."""
    weight: float = 1.0
    """The weight scales the loss of the message's tokens, if the message is trained."""


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...] = ()
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    images: tuple[ImageSource, ...] = ()
    """The messages hold an `image_mark` for each of these, in the same order."""

    @property
    def tool_names(self) -> list[str]:
        functions = (tool.get("function", tool) for tool in self.tools)
        return [str(function["name"]) for function in functions if isinstance(function, dict) and "name" in function]


@dataclass(frozen=True)
class Completion:
    """The prompt and the completion are plain text, and go through no chat template."""

    prompt: str
    completion: str


@dataclass(frozen=True)
class Group:
    """An objective scores these answers together. The best one comes first."""

    members: tuple[Conversation | Completion, ...]


@dataclass(frozen=True)
class Pair:
    chosen: Conversation | Completion
    rejected: Conversation | Completion

    @property
    def members(self) -> tuple[Conversation | Completion, ...]:
        return self.chosen, self.rejected


@dataclass(frozen=True)
class Text:
    """The text is a whole document, or one block of a large file that holds a single document."""

    text: str
    opens: bool = True
    closes: bool = True


@dataclass(frozen=True)
class Tokens:
    input_ids: NDArray[Any]
    labels: NDArray[Any] | None = None


Record = Conversation | Completion | Group | Pair | Text | Tokens
