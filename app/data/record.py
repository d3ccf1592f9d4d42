"""A row in its normal form, whatever format it came in."""

from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray


class BadRecord(Exception):
    """One record cannot be used. Whoever catches this adds where the record is."""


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
    """Further fields, such as `name` and `tool_call_id`, which reach the template as they are."""


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...] = ()
    template_kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Completion:
    """Plain text that goes through no chat template."""

    prompt: str
    completion: str


@dataclass(frozen=True)
class Pair:
    chosen: Conversation | Completion
    rejected: Conversation | Completion


@dataclass(frozen=True)
class Text:
    """A document, or a block of a large file that is one."""

    text: str
    opens: bool = True
    closes: bool = True


@dataclass(frozen=True)
class Tokens:
    input_ids: NDArray[Any]
    labels: NDArray[Any] | None = None


Record = Conversation | Completion | Pair | Text | Tokens
