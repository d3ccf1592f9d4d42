"""A row in its normal form, whatever format it came in."""

from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from app.data.issues import DataIssue


class BadRecord(Exception):
    """One record cannot be used. Whoever catches this adds where the record is."""


class MisshapenFile(BadRecord):
    """The fault is in the whole file, so skipping the record would not help."""


class NotARecord(BadRecord):
    """A row that is left out and counted, whatever `dataset.skip_bad_records` says."""

    def __init__(self, issue: DataIssue) -> None:
        super().__init__(issue)
        self.issue = issue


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
    weight: float = 1.0
    """Scales the loss of its tokens, if it is trained."""


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...] = ()
    template_kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def tool_names(self) -> list[str]:
        functions = (tool.get("function", tool) for tool in self.tools)
        return [str(function["name"]) for function in functions if isinstance(function, dict) and "name" in function]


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
