"""Read `dataset=preference` rows, which hold a chosen and a rejected answer in any of the common layouts."""

import os
import re
from dataclasses import replace
from typing import Any

from app.config import DatasetConfig
from app.data.formats.columns import USUAL_NAMES, conversation, has_column, plain_completion, required, with_history
from app.data.formats.messages import as_messages, from_cells
from app.data.formats.tools import read_tools
from app.data.record import BadRecord, Message, Pair, Record
from app.data.sources.fields import Tracked, as_structure, as_text, find, get, get_column

# Anthropic's hh-rlhf, and datasets that follow it, save a whole conversation as one text.
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
_PROMPT_NAMES = ("prompt", "messages", "conversations", "conversation", "question", "contents")
_BEDROCK_LABELS = ("preferred", "non-preferred")


def read(fields: Tracked, config: DatasetConfig) -> Record:
    request = get(dict(fields.items()), "input")  # OpenAI's files hold the messages and tools in this object
    if isinstance(request, dict) and not any(str(name).startswith("input.") for name in vars(config.columns).values()):
        others = {key: value for key, value in fields.items() if value is not request}
        fields.read.update(fields)
        fields = fields.inner(others | request, "column")
    prompt, *sides = from_cells(_prompt_and_sides(fields, config), fields)
    if not config.as_chat and not any(isinstance(value, list | dict) for value in (prompt, *sides)):
        prompt, *answers = text_sides(prompt, *sides)
        return Pair(*(plain_completion(prompt, answer, fields, config) for answer in answers))
    if prompt is None and all(isinstance(side, str) for side in sides):
        sides = [_transcript(side) for side in sides]
    chosen, rejected = (conversation(side, fields, config) for side in message_sides(prompt, sides, fields))
    if find(fields, "rejected_messages") and (tools := get(fields, "rejected_tools")):
        rejected = replace(rejected, tools=read_tools(tools))
    return Pair(chosen, rejected)


def _prompt_and_sides(fields: Tracked, config: DatasetConfig) -> list[Any]:
    """Return the prompt, which may be None, and then the chosen and the rejected side, as the row has them."""
    if not config.columns.chosen and not has_column(fields, "chosen", config):
        if (ranked := _gemini_pair(fields) or _bedrock_pair(fields)) is not None:
            return ranked
        if config.columns.rejected or find(fields, "rejected_messages", "rejected_response"):
            # ms-swift adds the rejected answer to a record for supervised training, whose answer is the chosen one.
            answer = find(fields, *USUAL_NAMES["messages"], "response", "output")
            config = replace(config, columns=replace(config.columns, chosen=answer))
    sides = [required(fields, "chosen", config), required(fields, "rejected", config)]
    return [_prompt(fields, config), *sides]


def _gemini_pair(fields: Tracked) -> list[Any] | None:
    if not find(fields, "contents") or not (completions := as_structure(get(fields, "completions"), "`completions`")):
        return None
    entries = _two(completions, "`completions`", fields)
    scores = [get(entry, "score") for entry in entries]
    if not all(isinstance(score, int | float) for score in scores) or scores[0] == scores[1]:
        raise BadRecord(f"its `completions` need two different numbers as their `score`, and have {scores!r:.60}")
    best_first = entries if scores[0] > scores[1] else entries[::-1]
    return [get(fields, "contents"), *(get(entry, "completion") for entry in best_first)]


def _bedrock_pair(fields: Tracked) -> list[Any] | None:
    last = get_column(dict(fields.items()), "messages.-1")
    if not isinstance(last, dict) or last.get("candidates") is None:
        return None
    labelled = {str(get(entry, "preferenceLabel")): entry for entry in _two(last["candidates"], "`candidates`", fields)}
    if set(labelled) != set(_BEDROCK_LABELS):
        raise BadRecord(
            "its `candidates` need preferred and non-preferred as their `preferenceLabel`, "
            f"and have {', '.join(labelled):.60}"
        )
    message = {key: value for key, value in last.items() if key != "candidates"}
    sides = [message | {"content": get(labelled[label], "content")} for label in _BEDROCK_LABELS]
    return [as_structure(get(fields, "messages"), "`messages`")[:-1], *sides]


def _two(answers: Any, what: str, fields: Tracked) -> list[Tracked]:
    if not isinstance(answers, list) or not all(isinstance(answer, dict) for answer in answers):
        raise BadRecord(f"its {what} should be a list of objects")
    if len(answers) != 2:
        raise BadRecord(f"it has {len(answers)} {what}, and a pair has two. To make pairs, set dataset.transform")
    return [fields.inner(answer, "answer's key") for answer in answers]


def _prompt(fields: Tracked, config: DatasetConfig) -> Any:
    """Return the pair's prompt, or None if no column has it and the two sides must hold it."""
    if config.columns.prompt or config.prompt_template:
        return required(fields, "prompt", config)
    sides = {str(name).lower() for name in (config.columns.chosen, config.columns.rejected)}
    if (prompt := get(fields, *(name for name in _PROMPT_NAMES if name not in sides))) is not None:
        return prompt
    if "response" in sides and (query := get(fields, "query")) is not None:  # ms-swift always applies the template
        return {"role": "user", "content": query}
    if find(fields, "instruction"):
        parts = (as_text(get(fields, name) or "", f"the {name}") for name in ("instruction", "input"))
        return "\n\n".join(part for part in parts if part.strip())
    return get(fields, "input") or None


def _transcript(text: str) -> list[dict[str, str]]:
    before, *turns = _SPEAKER.split(text)
    if before or not turns:
        raise BadRecord(
            "the pair has no prompt, and its sides are text, which cannot be divided into messages. Set "
            "dataset.columns.prompt, or add dataset.as_chat=false to take their common beginning as the prompt"
        )
    return [{"role": role, "content": content} for role, content in zip(turns[::2], turns[1::2], strict=True)]


def text_sides(prompt: Any, chosen: Any, rejected: Any) -> tuple[str, str, str]:
    """Return the prompt and both answers. Without a prompt, the whole words that both sides begin with become it."""
    chosen, rejected = as_text(chosen, "the chosen side"), as_text(rejected, "the rejected side")
    if prompt is not None:
        return as_text(prompt, "the prompt"), chosen, rejected
    common = os.path.commonprefix([chosen, rejected])
    last_gap = re.match(r"\S*\s+", common[::-1])
    length = len(common) - last_gap.end() if last_gap else 0
    return common[:length], chosen[length:], rejected[length:]


def message_sides(prompt: Any, given: list[Any], fields: Tracked) -> tuple[list[Message], list[Message]]:
    """Return the chosen and rejected sides as whole conversations, in which the prompt's messages are not trained."""
    sides = [
        as_messages(given[0], "assistant", "the chosen side", fields),
        as_messages(given[1], "assistant", "the rejected side", fields),
    ]
    if not all(sides):
        raise BadRecord("a side of the pair has no messages")
    context = [] if prompt is None else as_messages(prompt, "user", "the prompt", fields)
    if any(side[0].role != "assistant" for side in sides):
        # The sides are whole conversations. Some datasets repeat their opening in a column.
        sides = [_after_prompt_of(sides[1], sides[0]), _after_prompt_of(sides[0], sides[1])]
        alike = [one == other for one, other in zip(sides[0][:-1], sides[1][:-1], strict=False)]
        length = [*alike, False].index(False)
        while length and sides[0][length - 1].role == "assistant" and any(s[length].tool_calls for s in sides):
            length -= 1  # a turn's text and its calls may be messages of their own, and are scored together
        if any(message not in sides[0][:length] for message in context):
            raise BadRecord("the sides are whole conversations, which do not both begin with the record's prompt")
        context, sides = sides[0][:length], [side[length:] for side in sides]
    if not context:
        raise BadRecord("the pair has no prompt, and its sides do not begin alike. Set dataset.columns.prompt")
    context = [replace(message, trained=False) for message in with_history(context, fields)]
    return context + sides[0], context + sides[1]


def _after_prompt_of(other: list[Message], side: list[Message]) -> list[Message]:
    """If a side is only an answer and the other a whole conversation, put it in place of that one's last answer."""
    if side[0].role != "assistant":
        return side
    if other[-1].role != "assistant":
        raise BadRecord("one side of the pair is a conversation that does not end with an answer")
    asked = max(at for at, message in enumerate(other) if message.role != "assistant")
    return other[: asked + 1] + side
