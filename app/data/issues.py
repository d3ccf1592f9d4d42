"""Everything that preparation can leave out or change. Each is counted and printed."""

from dataclasses import dataclass, field
from enum import Enum

_EXAMPLES = 3


class DataIssue(Enum):
    """A value completes "N x ..."."""

    __hash__ = object.__hash__  # Enum's own is written in Python, and notes are counted for every record

    BAD_RECORD = "bad record skipped"
    FILTERED = "record left out by dataset.filter"
    CAPPED = "record left out by dataset.max_records"
    NO_ANSWER = "record dropped: it has nothing to supervise"
    TOO_LONG = "record dropped: no answer fits dataset.max_length"
    TURN_TOO_LONG = "answer dropped: it ends past dataset.max_length"
    TRUNCATED = "sample cut to dataset.max_length"
    SPLIT = "document split at dataset.max_length, with nothing lost"
    LONE_TOKEN = "last token left over after a cut, with nothing to predict it from"
    PAIR_TOO_LONG = "pair dropped: a side does not fit dataset.max_length"
    EQUAL_SIDES = "pair dropped: its sides are equal"
    MISSING_SHARD = "shard skipped, wholly or in part: it cannot be read"
    UNDESIRABLE = "record kept although its label is false; to drop these, add \"dataset.filter='label == true'\""
    EMPTY_ANSWER = "answer is empty, and teaches only to stop"
    EMPTY_PROMPT = "record has an empty prompt or user message"
    NO_TEMPLATE = "record is plain text, and skips the chat template; to use that, add dataset.as_chat=true"
    NO_CONTEXT = "answer not trained: no message comes before it"
    UNRECONCILED = "answer not trained: the template's finished turn cannot be joined to its generation prompt"
    JOINED = "answer joined to a generation prompt that the template's finished turn does not begin with"
    OPEN_REASONING = (
        "answer has no reasoning, and the template leaves its reasoning block open; "
        "turn reasoning off in dataset.template_kwargs"
    )
    NO_STOP = "answer has no stop token: the template writes none that the tokenizer knows"
    EARLY_STOP = "answer holds its stop token before its end too, where generation may stop short"
    LOST_REASONING = (
        "answer loses its reasoning to the template; if that has a switch such as enable_thinking, "
        "set it in dataset.template_kwargs"
    )
    SINGLE_REASONING = "answer loses its reasoning to dataset.rendering=single"
    SINGLE_CHARACTERS = "character of reasoning lost to dataset.rendering=single"
    LOST_CALLS = "answer loses tool calls to the template (with no text left, it is not trained)"
    LOST_TEXT = "answer loses the text beside its tool calls to the template"
    LOST_SYSTEM = "record loses its system message to the template"
    LOST_USER = "record loses a user's message to the template"
    LOST_TOOLS = "record loses its tool definitions to the template"
    LOST_RESULTS = "record loses its tool results to the template"
    ESCAPED = "record spells a special token, which stays text; dataset.parse_special_tokens=true parses it"


@dataclass
class IssueCounts:
    """Counts by the note's name, with the first few places."""

    counts: dict[str, int] = field(default_factory=dict)
    examples: dict[str, list[str]] = field(default_factory=dict)

    def add(self, name: str, count: int, *examples: str) -> None:
        if count:
            self.counts[name] = self.counts.get(name, 0) + count
            self.examples[name] = [*self.examples.get(name, ()), *examples][:_EXAMPLES]

    def merge(self, other: "IssueCounts") -> None:
        for name, count in other.counts.items():
            self.add(name, count, *other.examples[name])

    def lines(self) -> list[str]:
        lines = []
        for note in DataIssue:
            if count := self.counts.get(note.name):
                places = "; ".join(self.examples[note.name])
                lines.append(f"{count:,} x {note.value}" + (f" (at {places})" if places else ""))
        return lines
