"""Everything that preparing the data can leave out or change. Each is counted and printed."""

from dataclasses import dataclass, field
from enum import Enum

_EXAMPLES = 3


class DataIssue(Enum):
    """Each value follows a count, as in "3 x bad record skipped"."""

    __hash__ = object.__hash__  # Enum's own is written in Python, and issues are counted for every record

    BAD_RECORD = "bad record skipped"
    FILTERED = "record left out by dataset.filter"
    CAPPED = "record left out by dataset.max_records"
    TRANSFORMED_AWAY = "record left out by dataset.transform"
    NO_ANSWER = "record dropped: it has no tokens to train on"
    TOO_LONG = "record dropped: no answer fits dataset.max_length"
    TURN_TOO_LONG = "answer dropped: it ends past dataset.max_length"
    TRUNCATED = "sample truncated to dataset.max_length"
    SPLIT = "document split at dataset.max_length, with nothing lost"
    LONE_TOKEN = "single token dropped: it was left over after a split, and has no context"
    PAIR_TOO_LONG = "pair dropped: its chosen or rejected side is longer than dataset.max_length"
    EQUAL_SIDES = "pair dropped: its chosen and rejected sides are the same"
    MISSING_SHARD = "file skipped, wholly or in part: it cannot be read"
    UNDESIRABLE = "record trained although its label is false; to drop these, add \"dataset.filter='label == true'\""
    EMPTY_ANSWER = "answer is empty, so it teaches the model to stop at once"
    EMPTY_PROMPT = "record has an empty prompt or user message"
    NO_TEMPLATE = "record is plain text, so the chat template is not applied; to apply it, add dataset.as_chat=true"
    NO_CONTEXT = "answer not trained: it is the conversation's first message"
    UNRECONCILED = (
        "answer not trained: the chat template renders it in a way that cannot follow its own generation prompt; "
        "try another dataset.chat_template"
    )
    JOINED = (
        "answer trained after the generation prompt, as at inference, although the chat template starts a finished "
        "turn differently; this is usual for reasoning templates, and needs no action"
    )
    OPEN_REASONING = (
        "answer has no reasoning, so the reasoning block that the chat template opens is never closed; "
        "turn reasoning off in dataset.template_kwargs"
    )
    NO_STOP = (
        "answer has no stop token, so it does not teach the model to stop: the chat template ends it with no special "
        "token; name one in model.add_tokens, or use another dataset.chat_template"
    )
    EARLY_STOP = "answer contains its stop token before its end, so generation may stop early"
    LOST_REASONING = (
        "answer's reasoning not trained: the chat template drops it; if that has a switch such as enable_thinking, "
        "set it in dataset.template_kwargs"
    )
    SINGLE_REASONING = "earlier answer's reasoning not trained, because of dataset.rendering=single"
    SINGLE_CHARACTERS = "character of reasoning not trained, because of dataset.rendering=single"
    LOST_CALLS = "answer's tool calls not trained: the chat template drops them (an answer with no text is skipped)"
    LOST_TEXT = "answer's text not trained: the chat template drops the text beside tool calls"
    LOST_SYSTEM = "record's system message left out: the chat template drops it"
    LOST_USER = "record's user message left out: the chat template drops it"
    LOST_TOOLS = "record's tool definitions left out: the chat template drops them"
    LOST_RESULTS = "record's tool results left out: the chat template drops them"
    ESCAPED = (
        "record contains a special token's text, which is tokenized as plain text; if the token is meant, add "
        "dataset.parse_special_tokens=true"
    )


@dataclass
class IssueCounts:
    """By the issue's name, with where the first few occurred."""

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
        for issue in DataIssue:
            if count := self.counts.get(issue.name):
                origins = "; ".join(self.examples[issue.name])
                lines.append(f"{count:,} x {issue.value}" + (f" (at {origins})" if origins else ""))
        return lines
