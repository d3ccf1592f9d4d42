"""`dataset=alpaca`: an instruction, an optional input, and an output."""

import re

from app.config import DatasetConfig
from app.data.formats.columns import conversation, optional, plain_completion, read_history, required
from app.data.record import BadRecord, Message, Record
from app.data.sources.fields import as_text
from app.data.sources.tracking import Tracked


def read(fields: Tracked, config: DatasetConfig) -> Record:
    instruction = as_text(required(fields, "instruction", config), "the instruction")
    output = as_text(required(fields, "output", config), "the output")
    given = optional(fields, "input", config)
    values = {"instruction": instruction, "input": "" if given is None else as_text(given, "the input")}
    has_input = bool(values["input"].strip())
    history = read_history(fields)

    if not config.as_chat:
        if history:
            raise BadRecord("the record has a `history`, which needs a chat template. Add dataset.as_chat=true")
        wording = config.alpaca.with_input if has_input else config.alpaca.without_input
        prompt = re.sub(r"\{(instruction|input)\}", lambda placeholder: values[placeholder[1]], wording)
        return plain_completion(prompt, output, fields, config)

    question = f"{instruction}\n\n{values['input']}" if has_input else instruction
    return conversation([*history, Message("user", question), Message("assistant", output)], fields, config)
