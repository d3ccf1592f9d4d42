"""`dataset=preference`: a chosen and a rejected answer, in the forms that people save them."""

import os
import re
from dataclasses import replace
from typing import Any

from app.config import DatasetConfig
from app.data.formats.columns import USUAL_NAMES, conversation, plain_completion, required
from app.data.formats.messages import as_messages
from app.data.record import BadRecord, Message, Pair, Record
from app.data.sources.fields import Fields, as_text, find, get


def read(fields: Fields, config: DatasetConfig) -> Record:
    if isinstance(request := get(fields, "input"), dict):  # as OpenAI's files hold the messages and tools
        fields = fields | request
    sides = required(fields, "chosen", config), required(fields, "rejected", config)
    prompt = _prompt(fields, config)
    if config.as_chat or any(isinstance(value, list | dict) for value in (prompt, *sides)):
        return Pair(*(conversation(side, fields, config) for side in message_sides(prompt, *sides)))
    prompt, *answers = text_sides(prompt, *sides)
    return Pair(*(plain_completion(prompt, answer, fields, config) for answer in answers))


def _prompt(fields: Fields, config: DatasetConfig) -> Any:
    """None if the sides hold it."""
    if config.columns.prompt:
        return required(fields, "prompt", config)
    prompt = get(fields, "prompt", *USUAL_NAMES["messages"], "question")
    if prompt is None and find(fields, "instruction"):
        parts = (as_text(get(fields, name) or "", f"the {name}") for name in ("instruction", "input"))
        return "\n\n".join(part for part in parts if part.strip())
    return prompt


def text_sides(prompt: Any, chosen: Any, rejected: Any) -> tuple[str, str, str]:
    """Without a prompt of its own, a pair's is the whole words that both sides begin with."""
    chosen, rejected = as_text(chosen, "the chosen side"), as_text(rejected, "the rejected side")
    if prompt is not None:
        return as_text(prompt, "the prompt"), chosen, rejected
    common = os.path.commonprefix([chosen, rejected])
    last_gap = re.match(r"\S*\s+", common[::-1])
    length = len(common) - last_gap.end() if last_gap else 0
    return common[:length], chosen[length:], rejected[length:]


def message_sides(prompt: Any, chosen: Any, rejected: Any) -> tuple[list[Message], list[Message]]:
    """Two whole conversations, in which the prompt's messages are not trained."""
    sides = [
        as_messages(chosen, "assistant", "the chosen side"),
        as_messages(rejected, "assistant", "the rejected side"),
    ]
    if not all(sides):
        raise BadRecord("a side of the pair has no messages")
    context = [] if prompt is None else as_messages(prompt, "user", "the prompt")
    if any(side[0].role != "assistant" for side in sides):
        # The sides are whole conversations. Some sets repeat their opening in a column.
        alike = [one == other for one, other in zip(sides[0][:-1], sides[1][:-1], strict=False)]
        length = [*alike, False].index(False)
        if any(message not in sides[0][:length] for message in context):
            raise BadRecord("the sides are whole conversations, which do not both begin with the record's prompt")
        context, sides = sides[0][:length], [side[length:] for side in sides]
    if not context:
        raise BadRecord("the pair has no prompt, and its sides do not begin alike. Set dataset.columns.prompt")
    context = [replace(message, trained=False) for message in context]
    return context + sides[0], context + sides[1]
