"""`dataset=preference`: a chosen and a rejected answer, in the forms that people save them."""

import os
import re
from dataclasses import replace
from typing import Any

from app.config import DatasetConfig
from app.data.formats.columns import USUAL_NAMES, conversation, plain_completion, required, with_history
from app.data.formats.messages import as_messages, from_cells
from app.data.record import BadRecord, Message, Pair, Record
from app.data.sources.fields import as_text, find, get
from app.data.sources.tracking import Tracked

# Anthropic's hh-rlhf, and sets that follow it, save a whole conversation as one text.
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")


def read(fields: Tracked, config: DatasetConfig) -> Record:
    if isinstance(request := get(dict(fields.items()), "input"), dict):  # as OpenAI's files hold the messages and tools
        others = {key: value for key, value in fields.items() if value is not request}
        fields.read.update(fields)
        fields = fields.inner(others | request, "column")
    sides = [required(fields, "chosen", config), required(fields, "rejected", config)]
    prompt, *sides = from_cells([_prompt(fields, config), *sides], fields)
    if not config.as_chat and not any(isinstance(value, list | dict) for value in (prompt, *sides)):
        prompt, *answers = text_sides(prompt, *sides)
        return Pair(*(plain_completion(prompt, answer, fields, config) for answer in answers))
    if prompt is None and all(isinstance(side, str) for side in sides):
        sides = [_transcript(side) for side in sides]
    return Pair(*(conversation(side, fields, config) for side in message_sides(prompt, sides, fields)))


def _prompt(fields: Tracked, config: DatasetConfig) -> Any:
    """None if the sides hold it."""
    if config.columns.prompt:
        return required(fields, "prompt", config)
    prompt = get(fields, "prompt", *USUAL_NAMES["messages"], "question")
    if prompt is None and find(fields, "instruction"):
        parts = (as_text(get(fields, name) or "", f"the {name}") for name in ("instruction", "input"))
        return "\n\n".join(part for part in parts if part.strip())
    if prompt is None:
        return get(fields, "input") or None
    return prompt


def _transcript(text: str) -> list[dict[str, str]]:
    before, *turns = _SPEAKER.split(text)
    if before or not turns:
        raise BadRecord(
            "the pair has no prompt, and its sides are text, which cannot be divided into messages. Set "
            "dataset.columns.prompt, or add dataset.as_chat=false to take their common beginning as the prompt"
        )
    return [{"role": role, "content": content} for role, content in zip(turns[::2], turns[1::2], strict=True)]


def text_sides(prompt: Any, chosen: Any, rejected: Any) -> tuple[str, str, str]:
    """Without a prompt of its own, a pair's is the whole words that both sides begin with."""
    chosen, rejected = as_text(chosen, "the chosen side"), as_text(rejected, "the rejected side")
    if prompt is not None:
        return as_text(prompt, "the prompt"), chosen, rejected
    common = os.path.commonprefix([chosen, rejected])
    last_gap = re.match(r"\S*\s+", common[::-1])
    length = len(common) - last_gap.end() if last_gap else 0
    return common[:length], chosen[length:], rejected[length:]


def message_sides(prompt: Any, given: list[Any], fields: Tracked) -> tuple[list[Message], list[Message]]:
    """Two whole conversations, in which the prompt's messages are not trained."""
    sides = [
        as_messages(given[0], "assistant", "the chosen side", fields),
        as_messages(given[1], "assistant", "the rejected side", fields),
    ]
    if not all(sides):
        raise BadRecord("a side of the pair has no messages")
    context = [] if prompt is None else as_messages(prompt, "user", "the prompt", fields)
    if any(side[0].role != "assistant" for side in sides):
        # The sides are whole conversations. Some sets repeat their opening in a column.
        alike = [one == other for one, other in zip(sides[0][:-1], sides[1][:-1], strict=False)]
        length = [*alike, False].index(False)
        if any(message not in sides[0][:length] for message in context):
            raise BadRecord("the sides are whole conversations, which do not both begin with the record's prompt")
        context, sides = sides[0][:length], [side[length:] for side in sides]
    if not context:
        raise BadRecord("the pair has no prompt, and its sides do not begin alike. Set dataset.columns.prompt")
    context = [replace(message, trained=False) for message in with_history(context, fields)]
    return context + sides[0], context + sides[1]
