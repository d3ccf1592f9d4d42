"""Read `dataset=alpaca` rows, which hold an instruction, an optional input and an output."""

import re

from app.config import DatasetConfig
from app.data.formats.columns import conversation, filled_template, optional, plain_completion, read_history, required
from app.data.record import BadRecord, Message, Record
from app.data.sources.fields import Tracked, as_text


def read(fields: Tracked, config: DatasetConfig) -> Record:
    prompt = filled_template(fields, config.prompt_template) if config.prompt_template else _prompt(fields, config)
    output = as_text(required(fields, "output", config), "the output")
    history = read_history(fields)
    if config.as_chat:
        return conversation([*history, Message("user", prompt), Message("assistant", output)], fields, config)
    if history:
        raise BadRecord("the record has a `history`, which needs a chat template. Add dataset.as_chat=true")
    return plain_completion(prompt, output, fields, config)


def _prompt(fields: Tracked, config: DatasetConfig) -> str:
    instruction = as_text(required(fields, "instruction", config), "the instruction")
    given = optional(fields, "input", config)
    values = {"instruction": instruction, "input": "" if given is None else as_text(given, "the input")}
    has_input = bool(values["input"].strip())
    if config.as_chat:
        return f"{instruction}\n\n{values['input']}" if has_input else instruction
    wording = config.alpaca.with_input if has_input else config.alpaca.without_input
    return re.sub(r"\{(instruction|input)\}", lambda placeholder: values[placeholder[1]], wording)
