"""This module names, counts and reports everything that data preparation can leave out or change."""

import json
from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from app.messages import UserError

_EXAMPLES = 3
# Unread fields are listed under at most this many names, since data whose keys are ids would give a line for each.
_MOST_NAMES = 100


class DataIssue(Enum):
    """Each value follows a count, as in "3 x bad record skipped". Any `{}` in it is filled by `about`."""

    __hash__ = object.__hash__  # Enum's own is written in Python, and issues are counted for every record

    BAD_RECORD = "bad record skipped"
    FILTERED = "record left out by dataset.filter"
    CAPPED = "record left out by dataset.max_records"
    TRANSFORMED_AWAY = "record left out by dataset.transform"
    ZERO_WEIGHT = "record left out: its weight is 0"
    OTHER_WEIGHT = "record trained at the usual weight: its weight is not a number"
    REPEATED_HEADER = "row left out: it repeats the names of the columns"
    SWALLOWED_ROWS = (
        "record has a quoted cell of several lines, each with the tabs of a whole row, so an open quote may have "
        'joined records; if the quote is text, put the cell in quotes and write it as ""'
    )
    SPACED_CELLS = "record has a space after each separator, which is trained as part of the text"
    UNREAD = "{} `{}` is not read; {}"
    BOOKKEEPING = "{}"
    MORE_UNREAD = "further field is not read, under one of too many names to list; to use them, set dataset.transform"
    NO_ANSWER = "record dropped: it has no tokens to train on"
    TOO_LONG = "record dropped: no answer fits dataset.max_length"
    TURN_TOO_LONG = "answer dropped: it ends past dataset.max_length"
    TRUNCATED = "sample truncated to dataset.max_length"
    SPLIT = "document split at dataset.max_length, with nothing lost"
    LONE_TOKEN = "single token dropped: it was left over after a split, and has no context"
    LOST_IMAGE = "image cut from the start of a truncated sample, whose answer is trained without it"
    FIRST_FRAME = "image has several frames or pages, and only the first is read"
    IMAGES_FIRST = "record has no placeholder for its images, so they come before the text of its first question"
    UNFILLED_PLACEHOLDER = "record spells <image> but has no `images`, so that is trained as text"
    PAIR_TOO_LONG = "pair dropped: its chosen or rejected side is longer than dataset.max_length"
    EQUAL_SIDES = "pair dropped: its chosen and rejected sides are the same"
    EMPTY_TEXT = "record dropped: it has no text to score"
    ENDS_IN_PAD = (
        "record ends with the model's pad token, so it is scored at the token before that, as transformers scores "
        "it; a server that scores the very last token must be sent the text without it"
    )
    MISSING_SHARD = "file skipped, wholly or in part: it cannot be read"
    UNDESIRABLE = "record trained although its label is false; to drop these, add \"dataset.filter='label == true'\""
    EMPTY_ANSWER = "answer is empty, so it teaches the model to stop at once"
    EMPTY_PROMPT = "record has an empty prompt or user message"
    CUT_OFF = (
        "record says that its answer was cut off by a length limit, so it teaches the model to stop in mid-answer; "
        "leave it out with dataset.filter or dataset.transform"
    )
    CONSECUTIVE = (
        "assistant's message follows another, and each is a turn with its own stop token; if they are one answer, "
        "join them in a dataset.transform"
    )
    PARTLY_SKIPPED = "answer not trained: the rest of its turn, such as its tool calls, is flagged as skipped"
    MESSAGES_AS_TEXT = (
        "record has text that spells a list of messages, and is trained as that text; to train the messages, save "
        "both the prompt and the answer as JSON lists, or parse them in a dataset.transform"
    )
    CALLS_AS_TEXT = (
        "record has an answer that spells a tool call as JSON, and is trained as that text; for the template's own "
        "call syntax, move it to `tool_calls` in a dataset.transform"
    )
    UNDEFINED_TOOL = (
        "record calls a tool that it does not define; if its tools are in a column, set dataset.columns.tools"
    )
    TOOLS_IN_SYSTEM = "record's tools not given to the chat template: its system message lists them already"
    TOOLS_TWICE = (
        "record's tools are in the prompt twice: its system message lists them, and so does the chat template; "
        "remove one in a dataset.transform"
    )
    UNWRAPPED_RESULTS = "record's tool results had their markers removed, since the chat template writes its own"
    NO_TEMPLATE = "record is plain text, so the chat template is not applied; to apply it, add dataset.as_chat=true"
    NO_CONTEXT = (
        "answer not trained: it is the conversation's first message; to train such messages as raw text, add "
        "dataset=text dataset.columns.text=messages.0.content"
    )
    UNRECONCILED = (
        "answer not trained: the chat template renders it in a way that cannot follow its own generation prompt; "
        "try another dataset.chat_template"
    )
    JOINED = (
        "answer trained after the generation prompt, as at inference, although the chat template starts a finished "
        "turn differently; this is usual for reasoning templates, and needs no action"
    )
    EMPTY_REASONING = "answer has no reasoning, so it teaches the model to write an empty reasoning block; {}"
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
    LOST_CALLS = (
        "answer has tool calls that the chat template cannot write, so app.train refuses the data; set "
        "dataset.chat_template to one that writes them, or train without them with dataset.train_on.tool_calls=false"
    )
    LOST_CONTEXT_CALLS = (
        "answer's tool calls left out of the context: the chat template drops them (an answer with no text is skipped)"
    )
    LOST_TEXT = "answer's text not trained: the chat template drops the text beside tool calls"
    LOST_SYSTEM = "record's system message left out: the chat template drops it"
    LOST_USER = "record's user message left out: the chat template drops it"
    LOST_TOOLS = "record's tool definitions left out: the chat template drops them"
    LOST_RESULTS = "record's tool results left out: the chat template drops them"
    ESCAPED_MEDIA = "record spells the model's token for an image, a video or a sound, which is tokenized as plain text"
    ESCAPED = (
        "record contains a special token's text, which is tokenized as plain text; if the token is meant, name it in "
        "model.add_tokens or, if it is one of the chat template's, add dataset.parse_special_tokens=true"
    )

    def about(self, *details: str) -> "Finding":
        return Finding(self, details)


# Warnings come in this order of groups, and within a group the most frequent comes first. The first group loses whole
# files, the second text that would be trained, and the third context. All other issues follow, since they lose nothing.
_LOSSES = (
    "MISSING_SHARD",
    "BAD_RECORD FILTERED CAPPED TRANSFORMED_AWAY ZERO_WEIGHT SWALLOWED_ROWS NO_ANSWER TOO_LONG TURN_TOO_LONG TRUNCATED "
    "PAIR_TOO_LONG EQUAL_SIDES PARTLY_SKIPPED NO_CONTEXT UNRECONCILED LOST_REASONING SINGLE_REASONING LOST_CALLS "
    "LOST_TEXT EMPTY_TEXT",
    "SINGLE_CHARACTERS LOST_CONTEXT_CALLS LOST_SYSTEM LOST_USER LOST_TOOLS LOST_RESULTS UNREAD MORE_UNREAD LONE_TOKEN "
    "LOST_IMAGE FIRST_FRAME UNFILLED_PLACEHOLDER",
)
_LOSS_GROUP = {DataIssue[name]: group for group, names in enumerate(_LOSSES) for name in names.split()}


class Finding(NamedTuple):
    """A finding is an issue with details, such as a column's name. Each set of details is counted separately."""

    issue: DataIssue
    details: tuple[str, ...] = ()

    @classmethod
    def named(cls, name: str) -> "Finding":
        issue, _, details = name.partition(" ")
        return cls(DataIssue[issue], tuple(json.loads(details or "[]")))

    @property
    def name(self) -> str:
        return f"{self.issue.name} {json.dumps(self.details)}"

    @property
    def value(self) -> str:
        return self.issue.value.format(*self.details)


Issues = Counter[DataIssue | Finding]
"""This counter holds the issues of one record."""


@dataclass
class IssueCounts:
    """Issues are counted by name, and the locations of the first few cases are kept as examples."""

    counts: dict[str, int] = field(default_factory=dict)
    examples: dict[str, list[str]] = field(default_factory=dict)
    needed_lengths: list[int] = field(default_factory=list)
    """Each overlong record needs some `dataset.max_length` to be kept. The list holds the least and the greatest."""
    plain_prompts: int = 0
    """This many records are kept whose prompt is plain text, which goes through no chat template."""
    overlong: dict[str, int] = field(default_factory=dict)
    """The samples over `dataset.max_length` are counted by their whole length, which JSON needs as a string."""
    shortened: dict[str, int] = field(default_factory=dict)
    """Those that are kept in part are also counted by the length that is left."""

    @classmethod
    def total(cls, parts: Iterable["IssueCounts"]) -> "IssueCounts":
        whole = cls()
        for part in parts:
            whole.merge(part)
        return whole

    def add(self, name: str, count: int, *examples: str) -> None:
        if not count:
            return
        if name not in self.counts and len(self.counts) >= _MOST_NAMES and name.startswith(_OF_FIELDS):
            name = DataIssue.MORE_UNREAD.name
        self.counts[name] = self.counts.get(name, 0) + count
        self.examples[name] = [*self.examples.get(name, ()), *examples][:_EXAMPLES]

    def add_needed_lengths(self, *lengths: int) -> None:
        if lengths:
            self.needed_lengths = [bound([*self.needed_lengths, *lengths]) for bound in (min, max)]

    def add_overlong(self, whole: int, kept: int, count: int = 1) -> None:
        """Count samples of `whole` tokens, of which the length limit leaves `kept`, or 0 if it drops them."""
        _add_counts(self.overlong, {str(whole): count})
        _add_counts(self.shortened, {str(kept): count} if kept else {})

    def merge(self, other: "IssueCounts") -> None:
        for name, count in other.counts.items():
            self.add(name, count, *other.examples[name])
        self.add_needed_lengths(*other.needed_lengths)
        self.plain_prompts += other.plain_prompts
        _add_counts(self.overlong, other.overlong)
        _add_counts(self.shortened, other.shortened)

    def unread_names(self) -> set[str]:
        """Return the names in `counts` that stand for a field which is not read."""
        return {name for name in self.counts if name.startswith(_OF_FIELDS)}

    def lines(self, leaving_out: Container[str] = ()) -> list[str]:
        return [text + (f" (at {'; '.join(at)})" if at else "") for text, at in self.warnings(leaving_out).items()]

    def warnings(self, leaving_out: Container[str] = ()) -> dict[str, list[str]]:
        """Map each warning's text to the locations of its first few cases."""
        return {text: examples for _, text, examples in self.ranked_warnings(leaving_out)}

    def ranked_warnings(self, leaving_out: Container[str] = ()) -> list[tuple[tuple[int, int], str, list[str]]]:
        """Return each warning's rank, text and locations. The warning that loses the most has the lowest rank."""
        ranked = []
        for name, finding in self._findings(leaving_out):
            if finding.issue is not DataIssue.BOOKKEEPING:
                rank = (_LOSS_GROUP.get(finding.issue, len(_LOSSES)), -self.counts[name])
                ranked.append((rank, f"{self.counts[name]:,} x {finding.value}", self.examples[name]))
        return sorted(ranked, key=lambda warning: warning[0])

    def require_written_calls(self) -> None:
        """Refuse data in which the chat template has dropped tool calls that were meant to be trained."""
        if count := self.counts.get(DataIssue.LOST_CALLS.name):
            raise UserError(
                f"The chat template cannot write the tool calls of {count:,} answer(s), so the model would not learn "
                f"them (at {'; '.join(self.examples[DataIssue.LOST_CALLS.name])}).\n"
                "Set dataset.chat_template to a template that writes tool calls, or choose a model that has one. "
                "To train without the calls, add dataset.train_on.tool_calls=false."
            )

    def bookkeeping(self, leaving_out: Container[str] = ()) -> str:
        """Return one line that lists unread metadata fields, such as ids and sources, or "" if there are none."""
        names = [f.value or '""' for _, f in self._findings(leaving_out) if f.issue is DataIssue.BOOKKEEPING]
        return f"Taken for bookkeeping, and not read: {', '.join(names)}." if names else ""

    def explain_emptiness(self) -> list[str]:
        """Return the lines of an error message that explain why no record is left."""
        lines = [f"  {line}" for line in self.lines()]
        if self.needed_lengths:
            least, greatest = self.needed_lengths
            lines.append(f"To keep every record, or at least its first answer, add dataset.max_length={greatest}.")
            if least < greatest:
                lines[-1] += f" The shortest needs {least}."
        return lines

    def _findings(self, leaving_out: Container[str]) -> list[tuple[str, Finding]]:
        order = list(DataIssue)
        findings = [(name, Finding.named(name)) for name in self.counts if name not in leaving_out]
        return sorted(findings, key=lambda pair: (order.index(pair[1].issue), pair[1].details))


def _add_counts(counts: dict[str, int], more: dict[str, int]) -> None:
    for key, count in more.items():
        counts[key] = counts.get(key, 0) + count


_OF_FIELDS = (f"{DataIssue.UNREAD.name} ", f"{DataIssue.BOOKKEEPING.name} ")
