"""From a row's fields to a `Record`, for each kind of data set."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from app.config import DatasetConfig, DatasetKind
from app.data.formats.messages import link_results, read_messages, read_tools
from app.data.formats.preference import as_messages, message_sides, text_sides
from app.data.record import BadRecord, Completion, Conversation, Message, Pair, Record, Text, Tokens
from app.data.sources.fields import as_structure, as_text, describe, find, get

Fields = dict[str, Any]

_USUAL_NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "tools": ("tools", "functions"),
    "chosen": ("chosen", "preferred_output"),
    "rejected": ("rejected", "non_preferred_output"),
}
_TELLTALE = {
    DatasetKind.preference: "chosen",
    DatasetKind.chat: "messages",
    DatasetKind.prompt_completion: "completion",
    DatasetKind.alpaca: "instruction",
    DatasetKind.indexed: "input_ids",
    DatasetKind.text: "text",
}
_MEDIA = ("images", "image", "videos", "audios")


def read_record(fields: Fields, config: DatasetConfig) -> Record:
    for name in _MEDIA:
        if fields.get(name):
            raise BadRecord(f"the record has `{name}`; only text can be trained")
    return _READERS[config.kind](fields, config)


def _names(column: str, config: DatasetConfig) -> tuple[str, ...]:
    given = getattr(config.columns, column)
    return (given,) if given else _USUAL_NAMES.get(column, (column,))


def _optional(fields: Fields, column: str, config: DatasetConfig) -> Any:
    return get(fields, *_names(column, config))


def _required(fields: Fields, column: str, config: DatasetConfig) -> Any:
    names = _names(column, config)
    if (value := get(fields, *names)) is not None:
        return value
    if find(fields, *names) is not None:
        raise BadRecord(f"its `{names[0]}` is null")
    fix = f"Name the column with dataset.columns.{column}=NAME, or choose another kind with dataset="
    others = [kind for kind in _TELLTALE if kind is not config.kind]
    matching = [kind for kind in others if find(fields, *_USUAL_NAMES.get(_TELLTALE[kind], [_TELLTALE[kind]]))]
    fix = f"Add dataset={matching[0]}" if matching else fix + "|".join(others)
    raise BadRecord(f"the record has no `{names[0]}`, only: {', '.join(fields):.200}. {fix}")


def _conversation(messages: list[Message], fields: Fields, config: DatasetConfig) -> Conversation:
    if system := as_text(_optional(fields, "system", config) or "", "`system`"):
        if not messages or messages[0].role != "system":
            messages = [Message("system", system), *messages]
        elif messages[0].content != system:
            raise BadRecord("the record has a `system` column and another system message")
    kwargs = as_structure(get(fields, "chat_template_kwargs", "template_kwargs"), "`template_kwargs`") or {}
    if not isinstance(kwargs, dict):
        raise BadRecord(f"`template_kwargs` should be an object, and is {describe(kwargs)}")
    return Conversation(tuple(link_results(messages)), read_tools(_optional(fields, "tools", config)), kwargs)


def _chat(fields: Fields, config: DatasetConfig) -> Record:
    messages = read_messages(_required(fields, "messages", config), "the conversation")
    if get(fields, "chosen") is not None and (not messages or messages[-1].role != "assistant"):
        raise BadRecord(
            "the record is a preference pair. Add dataset=preference objective=dpo. "
            "To train on its chosen side, add dataset=prompt_completion "
            f"dataset.columns.prompt={find(fields, *_names('messages', config))} dataset.columns.completion=chosen"
        )
    return _conversation(messages, fields, config)


def _prompt_completion(fields: Fields, config: DatasetConfig) -> Record:
    prompt, completion = _required(fields, "prompt", config), _required(fields, "completion", config)
    if not (config.as_chat or isinstance(prompt, list | dict) or isinstance(completion, list | dict)):
        return _plain(as_text(prompt, "the prompt"), as_text(completion, "the completion"), fields, config)

    context = [
        replace(message, trained=message.trained and config.train_on.prompts)
        for message in as_messages(prompt, "user", "the prompt")
    ]
    return _conversation(context + as_messages(completion, "assistant", "the completion"), fields, config)


def _alpaca(fields: Fields, config: DatasetConfig) -> Record:
    instruction = as_text(_required(fields, "instruction", config), "the instruction")
    output = as_text(_required(fields, "output", config), "the output")
    given = _optional(fields, "input", config)
    values = {"instruction": instruction, "input": "" if given is None else as_text(given, "the input")}
    has_input = bool(values["input"].strip())
    history = as_structure(get(fields, "history"), "`history`") or []
    if not config.as_chat:
        if history:
            raise BadRecord("the record has a `history`, which needs a chat template. Add dataset.as_chat=true")
        wording = config.alpaca.with_input if has_input else config.alpaca.without_input
        return _plain(re.sub(r"\{(instruction|input)\}", lambda m: values[m[1]], wording), output, fields, config)
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRecord("`history` should be a list of [instruction, output] pairs")
    exchanges = [*history, [f"{instruction}\n\n{values['input']}" if has_input else instruction, output]]
    messages = [
        Message(role, as_text(text, "`history`"))
        for pair in exchanges
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    return _conversation(messages, fields, config)


def _preference(fields: Fields, config: DatasetConfig) -> Record:
    if isinstance(request := get(fields, "input"), dict):  # as OpenAI's files hold the messages and tools
        fields = fields | request
    sides = _required(fields, "chosen", config), _required(fields, "rejected", config)
    if config.columns.prompt:
        prompt = _required(fields, "prompt", config)
    elif (prompt := get(fields, "prompt", *_USUAL_NAMES["messages"], "question")) is None and find(
        fields, "instruction"
    ):
        parts = (as_text(get(fields, name) or "", f"the {name}") for name in ("instruction", "input"))
        prompt = "\n\n".join(part for part in parts if part.strip())
    if config.as_chat or any(isinstance(value, list | dict) for value in (prompt, *sides)):
        return Pair(*(_conversation(side, fields, config) for side in message_sides(prompt, *sides)))
    prompt, *answers = text_sides(prompt, *sides)
    return Pair(*(_plain(prompt, answer, fields, config) for answer in answers))


def _text(fields: Fields, config: DatasetConfig) -> Record:
    text = _required(fields, "text", config)
    return text if isinstance(text, Text) else Text(as_text(text, "the text"))


def _tokens(fields: Fields, config: DatasetConfig) -> Record:
    ids = _integers(_required(fields, "input_ids", config), "input_ids")
    labels = (_required if config.columns.labels else _optional)(fields, "labels", config)
    labels = None if labels is None else _integers(labels, "labels")
    if labels is not None and len(labels) != len(ids):
        raise BadRecord(f"it has {len(ids):,} input_ids and {len(labels):,} labels")
    if (attended := get(fields, "attention_mask")) is None:
        return Tokens(ids, labels)
    if len(real := _integers(attended, "attention_mask") != 0) != len(ids):
        raise BadRecord(f"it has {len(ids):,} input_ids and an attention_mask of {len(real):,}")
    return Tokens(ids[real], None if labels is None else labels[real])


def _integers(value: Any, name: str) -> NDArray[Any]:
    value = as_structure(value, f"`{name}`")
    if isinstance(value, np.ndarray):
        return value
    if not isinstance(value, list) or not all(type(n) in (int, float) and abs(n) < 2**53 and n % 1 == 0 for n in value):
        raise BadRecord(f"`{name}` should be a list of whole numbers")
    return np.array(value, dtype=np.int64)


def _plain(prompt: str, completion: str, fields: Fields, config: DatasetConfig) -> Completion:
    for column in ("system", "tools"):
        if _optional(fields, column, config):
            raise BadRecord(f"the record has `{column}`, which needs a chat template. Add dataset.as_chat=true")
    return Completion(prompt, completion)


_READERS: dict[DatasetKind, Callable[[Fields, DatasetConfig], Record]] = {
    DatasetKind.chat: _chat,
    DatasetKind.prompt_completion: _prompt_completion,
    DatasetKind.alpaca: _alpaca,
    DatasetKind.preference: _preference,
    DatasetKind.text: _text,
    DatasetKind.indexed: _tokens,
}
