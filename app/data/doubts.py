"""What looks wrong in a conversation that can be trained all the same."""

import re

from app.config import Markers
from app.data.issues import DataIssue, Issues
from app.data.record import Conversation

_NAME = r"""["']name["']\s*:\s*["']([^"']+)["']"""
_OPENS_WITH_CALL = re.compile(rf"\s*\[?\s*\{{\s*{_NAME}")


def count_doubts(conversation: Conversation, markers: Markers, issues: Issues) -> None:
    messages, defined = conversation.messages, set(conversation.tool_names)
    issues[DataIssue.EMPTY_PROMPT] += any(m.role == "user" and not m.content.strip() for m in messages)

    answers = [message for message in messages if message.role == "assistant"]
    inline_call = rf"{re.escape(markers.tool_call[0])}\s*\{{\s*{_NAME}"
    called = {call.name for answer in answers for call in answer.tool_calls}
    called |= {name for answer in answers for name in re.findall(inline_call, answer.content)}
    if undefined := called - defined:
        # Some sets describe their tools in the prompt.
        prompts = "\n".join(m.content for m in messages if m.role in ("system", "developer", "user"))
        issues[DataIssue.UNDEFINED_TOOL] += any(defined or name not in prompts for name in undefined)

    spelt = (_OPENS_WITH_CALL.match(answer.content) for answer in answers if defined)
    issues[DataIssue.CALLS_AS_TEXT] += any(match and match[1] in defined for match in spelt)
