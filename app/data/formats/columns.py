"""What the formats share: finding a column by the user's name for it, and the columns that go with any record."""

from typing import Any

from app.config import DatasetConfig, DatasetKind
from app.data.formats.content import read_content
from app.data.formats.messages import read_messages
from app.data.formats.tools import link_results, read_tools
from app.data.formats.turns import joined_turns
from app.data.record import BadRecord, Completion, Conversation, Message
from app.data.sources.fields import Fields, as_structure, as_text, describe, find, get
from app.data.sources.tracking import Tracked

USUAL_NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "tools": ("tools", "functions"),
    "chosen": ("chosen", "preferred_output"),
    "rejected": ("rejected", "non_preferred_output"),
}
# A column that shows a record to be of this kind, for suggesting the right `dataset=`.
_TELLTALE = {
    DatasetKind.preference: "chosen",
    DatasetKind.chat: "messages",
    DatasetKind.prompt_completion: "completion",
    DatasetKind.alpaca: "instruction",
    DatasetKind.indexed: "input_ids",
    DatasetKind.text: "text",
}


def column_names(column: str, config: DatasetConfig) -> tuple[str, ...]:
    given = getattr(config.columns, column, None)
    return (given,) if given else USUAL_NAMES.get(column, (column,))


def optional(fields: Fields, column: str, config: DatasetConfig) -> Any:
    return get(fields, *column_names(column, config))


def required(fields: Fields, column: str, config: DatasetConfig) -> Any:
    names = column_names(column, config)
    if (value := get(fields, *names)) is not None:
        return value
    if find(fields, *names) is not None:
        raise BadRecord(f"its `{names[0]}` is null")
    problem = f"the record has no `{names[0]}`, only: {', '.join(fields):.200}"
    if config._target_ is not None:
        raise BadRecord(problem)
    others = [kind for kind in _TELLTALE if kind is not config.kind]
    for kind in others:
        if find(fields, *USUAL_NAMES.get(_TELLTALE[kind], [_TELLTALE[kind]])):
            raise BadRecord(f"{problem}. Add dataset={kind}")
    raise BadRecord(
        f"{problem}. Name the column with dataset.columns.{column}=NAME, or choose another kind with "
        f"dataset={'|'.join(others)}. For any other form, set dataset.transform"
    )


def conversation(messages: list[Message], fields: Tracked, config: DatasetConfig) -> Conversation:
    """With the row's system message, tools and template variables."""
    if system := read_content(optional(fields, "system", config) or "", fields, "`system`").text:
        if not messages or messages[0].role != "system":
            messages = [Message("system", system), *messages]
        elif messages[0].content != system:
            raise BadRecord("the record has a `system` column and another system message")
    kwargs = as_structure(get(fields, "chat_template_kwargs", "template_kwargs"), "`template_kwargs`") or {}
    if not isinstance(kwargs, dict):
        raise BadRecord(f"`template_kwargs` should be an object, and is {describe(kwargs)}")
    turns = link_results(joined_turns(messages, config.markers, fields.issues))
    return Conversation(tuple(turns), read_tools(optional(fields, "tools", config)), kwargs)


def read_history(fields: Tracked) -> list[Message]:
    """The earlier turns in a `history` column: [question, answer] pairs, or messages."""
    history = as_structure(get(fields, "history"), "`history`") or []
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        turns = (turn for pair in history for turn in zip(("user", "assistant"), pair, strict=True))
        return [Message(role, as_text(text, "`history`")) for role, text in turns]
    if isinstance(history, list) and all(isinstance(message, dict) for message in history):
        return read_messages(history, "`history`", fields)
    raise BadRecord("`history` should be a list of [question, answer] pairs, or of messages")


def with_history(messages: list[Message], fields: Tracked) -> list[Message]:
    """The row's `history` after any system message, unless the messages hold it already or it is something else."""
    if (column := find(fields, "history")) is None:
        return messages
    try:
        history = read_history(fields)
    except BadRecord:
        fields.read.discard(column)
        return messages
    opening = int(bool(messages) and messages[0].role == "system")
    texts = [[(m.role, m.content) for m in turns if m.role != "system"] for turns in (history, messages)]
    if texts[1][: len(texts[0])] == texts[0]:
        return messages
    return messages[:opening] + [m for m in history if not (opening and m == messages[0])] + messages[opening:]


def plain_completion(prompt: str, completion: str, fields: Tracked, config: DatasetConfig) -> Completion:
    for column in ("system", "tools"):
        if optional(fields, column, config):
            raise BadRecord(f"the record has `{column}`, which needs a chat template. Add dataset.as_chat=true")
    return Completion(prompt, completion)
