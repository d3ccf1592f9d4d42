"""`dataset=alpaca`: an instruction, an optional input, and an output."""

import re

from app.config import DatasetConfig
from app.data.formats.columns import conversation, optional, plain_completion, required
from app.data.record import BadRecord, Message, Record
from app.data.sources.fields import Fields, as_structure, as_text, get


def read(fields: Fields, config: DatasetConfig) -> Record:
    instruction = as_text(required(fields, "instruction", config), "the instruction")
    output = as_text(required(fields, "output", config), "the output")
    given = optional(fields, "input", config)
    values = {"instruction": instruction, "input": "" if given is None else as_text(given, "the input")}
    has_input = bool(values["input"].strip())
    history = as_structure(get(fields, "history"), "`history`") or []

    if not config.as_chat:
        if history:
            raise BadRecord("the record has a `history`, which needs a chat template. Add dataset.as_chat=true")
        wording = config.alpaca.with_input if has_input else config.alpaca.without_input
        prompt = re.sub(r"\{(instruction|input)\}", lambda placeholder: values[placeholder[1]], wording)
        return plain_completion(prompt, output, fields, config)

    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRecord("`history` should be a list of [instruction, output] pairs")
    question = f"{instruction}\n\n{values['input']}" if has_input else instruction
    messages = [
        Message(role, as_text(text, "`history`"))
        for exchange in [*history, [question, output]]
        for role, text in zip(("user", "assistant"), exchange, strict=True)
    ]
    return conversation(messages, fields, config)
