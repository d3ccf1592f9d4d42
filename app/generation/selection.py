"""This module chooses which of a prompt's answers are kept, and writes them as rows that train as they are."""

from collections.abc import Sequence
from typing import Any

from app.config import Keep
from app.data.formats.writing import message_fields
from app.data.record import Completion, Conversation
from app.generation.base import Answer, Request

Line = dict[str, Any]


def kept_lines(
    request: Request, answers: Sequence[Answer], rewards: Sequence[float] | None, keep: Keep, min_reward: float
) -> list[Line]:
    """Among equal rewards the earlier sample is taken, so that the choice favours no length."""
    if rewards is None or keep is Keep.all:
        return [_single(request, answer, rewards and rewards[at]) for at, answer in enumerate(answers)]
    if not (finished := [at for at, answer in enumerate(answers) if answer.stopped]):
        return []
    best = max(finished, key=rewards.__getitem__)
    if keep is Keep.best:
        return [_single(request, answers[best], rewards[best])] if rewards[best] > min_reward else []
    # A cut answer would be trained as if it had stopped there, so a finished one that is as bad goes first.
    worst = min(range(len(answers)), key=lambda at: (rewards[at], not answers[at].stopped))
    if rewards[worst] == rewards[best] or answers[worst].message == answers[best].message:
        return []
    scores = {"chosen_reward": rewards[best], "rejected_reward": rewards[worst]}
    return [_pair(request, answers[best], answers[worst]) | scores]


def _single(request: Request, answer: Answer, reward: Any) -> Line:
    record = request.record
    if isinstance(record, Completion):
        messages: list[Line] = [{"role": "user", "content": record.prompt}]
        beside: Line = {"prompt": record.prompt, "completion": answer.text}
    else:  # only the generated answer is to be trained
        messages = [fields | {"weight": 0} if fields["role"] == "assistant" else fields for fields in _context(record)]
        beside = _beside_messages(record)
    messages.append(message_fields(answer.message))
    return request.other_columns | beside | {"messages": messages, "reward": reward, "finish_reason": _ending(answer)}


def _pair(request: Request, chosen: Answer, rejected: Answer) -> Line:
    record = request.record
    if isinstance(record, Completion):
        pair: Line = {"prompt": record.prompt, "chosen": chosen.text, "rejected": rejected.text}
    else:
        sides = {"chosen": [message_fields(chosen.message)], "rejected": [message_fields(rejected.message)]}
        pair = _beside_messages(record) | {"prompt": _context(record)} | sides
    return request.other_columns | pair | ({} if rejected.stopped else {"rejected_finish_reason": _ending(rejected)})


def _context(record: Conversation) -> list[Line]:
    parts = [{"type": "image"}] * len(record.images)
    return [message_fields(message, parts) for message in record.messages]


def _beside_messages(record: Conversation) -> Line:
    columns = {"tools": record.tools, "images": record.images, "chat_template_kwargs": record.template_kwargs}
    return {name: value for name, value in columns.items() if value}


def _ending(answer: Answer) -> str:
    return "stop" if answer.stopped else "length"
