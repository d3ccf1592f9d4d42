"""Find a column by the user's name for it, and read the columns that all formats share.

`dataset.prompt_template` stands in for the `prompt` column here, and `conversation` adds `dataset.system`.
"""

import json
from typing import Any

from app.config import DatasetConfig, DatasetKind
from app.config.prompt_template import template_parts
from app.data.formats.content import content_of, read_content
from app.data.formats.messages import read_messages
from app.data.formats.tools import link_results, read_tools
from app.data.formats.turns import joined_turns
from app.data.record import BadRecord, Completion, Conversation, Message, NeedsSetting
from app.data.sources.fields import (
    Fields,
    Tracked,
    as_structure,
    as_text,
    column_list,
    describe,
    find,
    find_column,
    get,
    get_column,
)

USUAL_NAMES = {
    "messages": ("messages", "conversations", "conversation", "contents"),
    "tools": ("tools", "functions", "toolConfig.tools"),
    "chosen": ("chosen", "preferred_output", "chosen_messages"),
    "rejected": ("rejected", "non_preferred_output", "rejected_messages", "rejected_response"),
}
# Each column marks a record as being of its kind, so that an error can suggest the right `dataset=`.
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
    if column == "prompt" and config.prompt_template:
        return filled_template(fields, config.prompt_template)
    return get_column(fields, *column_names(column, config))


def filled_template(fields: Fields, template: str) -> str:
    """Return the prompt that `dataset.prompt_template` makes of a row."""
    return "".join(text + (_cell(fields, name) if name else "") for text, name in template_parts(template))


def _cell(fields: Fields, name: str) -> str:
    if (key := find(fields, name)) is None:
        raise BadRecord(f"the record has no `{name}`, only: {', '.join(fields):.200}. Check dataset.prompt_template")
    if isinstance(value := fields[key], bool):
        return json.dumps(value)
    return as_text(value, f"`{name}`, which dataset.prompt_template names,")


def has_column(fields: Fields, column: str, config: DatasetConfig) -> bool:
    if column == "prompt" and config.prompt_template:
        return True
    return any(find_column(fields, name) is not None for name in column_names(column, config))


def required(fields: Fields, column: str, config: DatasetConfig) -> Any:
    names = column_names(column, config)
    if (value := optional(fields, column, config)) is not None:
        return value
    if null := next((name for name in names if find_column(fields, name) is not None), None):
        raise BadRecord(f"its `{null}` is null")
    problem = f"the record has no `{names[0]}`, only: {', '.join(column_list(fields, nested='.' in names[0])):.200}"
    if config._target_ is not None:
        raise BadRecord(problem)
    if getattr(config.columns, column, None):
        raise BadRecord(f"{problem}. Check dataset.columns.{column}")
    if config.kind is DatasetKind.chat and find(fields, "text") and find(fields, "label"):
        raise BadRecord(f"{problem}. Add dataset=labelled objective=classify, or dataset=text to train on the text")
    others = [kind for kind in _TELLTALE if kind is not config.kind]
    for kind in [] if has_column(fields, _TELLTALE.get(config.kind, "label"), config) else others:
        if find(fields, *USUAL_NAMES.get(_TELLTALE[kind], [_TELLTALE[kind]])):
            objective = " objective=dpo" if kind is DatasetKind.preference else ""
            raise BadRecord(f"{problem}. Add dataset={kind}{objective}")
    raise BadRecord(
        f"{problem}. Name the column with dataset.columns.{column}=NAME, or choose another kind with "
        f"dataset={'|'.join(others)}. For any other form, set dataset.transform"
    )


def conversation(messages: list[Message], fields: Tracked, config: DatasetConfig) -> Conversation:
    """Build a conversation from the messages and the row's system message, tools and template variables."""
    if system := _system(fields, config):
        if not messages or messages[0].role != "system":
            messages = [Message("system", system), *messages]
        elif messages[0].content != system:
            raise BadRecord("the record has a `system` column and another system message")
    elif config.system and not any(message.role in ("system", "developer") for message in messages):
        messages = [Message("system", config.system), *messages]
    kwargs = as_structure(get(fields, "chat_template_kwargs", "template_kwargs"), "`template_kwargs`") or {}
    if not isinstance(kwargs, dict):
        raise BadRecord(f"`template_kwargs` should be an object, and is {describe(kwargs)}")
    turns = link_results(joined_turns(messages, config.markers, fields.issues))
    return Conversation(tuple(turns), read_tools(optional(fields, "tools", config)), kwargs)


def _system(fields: Tracked, config: DatasetConfig) -> str:
    given = optional(fields, "system", config)
    if given is None and find(fields, *USUAL_NAMES["messages"]) == "contents":
        given = get(fields, "systemInstruction", "system_instruction")
    if isinstance(given, dict):  # Gemini's is a message, whose role means nothing
        message = fields.inner(given, "system message's key")
        get(message, "role")
        given = content_of(message)
        if given is None:
            raise BadRecord(f"its system message has no `content` or `parts`, only: {', '.join(message):.200}")
    return read_content(given or "", fields, "`system`").text


def read_history(fields: Tracked) -> list[Message]:
    """Read the earlier turns from a `history` column, which holds [question, answer] pairs or messages."""
    history = as_structure(get(fields, "history"), "`history`") or []
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        turns = (turn for pair in history for turn in zip(("user", "assistant"), pair, strict=True))
        return [Message(role, as_text(text, "`history`")) for role, text in turns]
    if isinstance(history, list) and all(isinstance(message, dict) for message in history):
        return read_messages(history, "`history`", fields)
    raise BadRecord("`history` should be a list of [question, answer] pairs, or of messages")


def with_history(messages: list[Message], fields: Tracked) -> list[Message]:
    """Insert the row's `history` after any system message, unless it is there already or is not a list of turns."""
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
    if config.system:
        raise NeedsSetting("it is plain text, and dataset.system needs a chat template. Add dataset.as_chat=true")
    for column in ("system", "tools"):
        if optional(fields, column, config):
            raise BadRecord(f"the record has `{column}`, which needs a chat template. Add dataset.as_chat=true")
    return Completion(prompt, completion)
