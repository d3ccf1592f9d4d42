"""Join consecutive assistant messages that make up one turn.

Many formats store a turn's reasoning, its text and each of its calls as messages of their own. Rendered apart, each
would end in a stop token, and the model would learn to stop before it has made its calls.
"""

from dataclasses import replace

from app.config import Markers
from app.data.issues import DataIssue, Issues
from app.data.record import Message


def joined_turns(messages: list[Message], markers: Markers, issues: Issues) -> list[Message]:
    turns: list[Message] = []
    for message in messages:
        if not turns or not turns[-1].role == message.role == "assistant":
            turns.append(message)
            continue
        before = turns[-1]
        unfinished = not (before.content.strip() or before.tool_calls)
        has_calls = bool(message.tool_calls) or message.content.lstrip().startswith(markers.tool_call[0])
        # A skipped message before a trained one stays apart: it is only a prompt, so its stop token is not trained.
        if (unfinished or has_calls) and before.trained >= message.trained:
            issues[DataIssue.PARTLY_SKIPPED] += before.trained > message.trained
            turns[-1] = _joined(before, message)
        else:
            issues[DataIssue.CONSECUTIVE] += before.trained or message.trained
            turns.append(message)
    return turns


def _joined(first: Message, second: Message) -> Message:
    return replace(
        second,
        content="\n".join(text for text in (first.content, second.content) if text.strip()),
        reasoning="\n\n".join(filter(None, (first.reasoning, second.reasoning))),
        tool_calls=first.tool_calls + second.tool_calls,
        extra=first.extra | second.extra,
    )
