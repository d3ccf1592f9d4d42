"""This module finds what looks wrong in a conversation, and removes markers that the template would repeat."""

import re
from dataclasses import replace

from app.config import Markers
from app.data.issues import DataIssue, Issues
from app.data.record import Conversation, Message

_NAME = r"""["']name["']\s*:\s*["']([^"']+)["']"""
_OPENS_WITH_CALL = re.compile(rf"\s*\[?\s*\{{\s*{_NAME}")


def without_repeats(conversation: Conversation, template: str, markers: Markers, issues: Issues) -> Conversation:
    if _system_lists_tools(conversation):
        if any(message.tool_calls for message in conversation.messages):
            issues[DataIssue.TOOLS_TWICE] += 1  # a template may need the definitions to write such calls
        else:
            issues[DataIssue.TOOLS_IN_SYSTEM] += 1
            conversation = replace(conversation, tools=())
    if markers.tool_response[0] not in template:
        return conversation
    messages = tuple(result for message in conversation.messages for result in _unwrapped(message, markers))
    issues[DataIssue.UNWRAPPED_RESULTS] += messages != conversation.messages
    return replace(conversation, messages=messages)


def _system_lists_tools(conversation: Conversation) -> bool:
    if not conversation.tools or not conversation.messages or conversation.messages[0].role != "system":
        return False
    system, names = conversation.messages[0].content, conversation.tool_names
    return bool(names) and set(re.findall(_NAME, system)) >= set(names) and "parameters" in system


def _unwrapped(message: Message, markers: Markers) -> list[Message]:
    """Split a tool message that holds only marked result blocks into one unmarked message for each block."""
    opening, closing = markers.tool_response
    if message.role != "tool" or not message.content.lstrip().startswith(opening):
        return [message]
    *blocks, rest = (block.strip() for block in message.content.split(closing))
    if rest or not all(block.startswith(opening) for block in blocks):
        return [message]
    return [replace(message, content=block.removeprefix(opening).strip()) for block in blocks]


def count_warnings(conversation: Conversation, markers: Markers, issues: Issues) -> None:
    messages, defined = conversation.messages, set(conversation.tool_names)
    issues[DataIssue.EMPTY_PROMPT] += any(m.role == "user" and not m.content.strip() for m in messages)

    answers = [message for message in messages if message.role == "assistant"]
    inline_call = rf"{re.escape(markers.tool_call[0])}\s*\{{\s*{_NAME}"
    called = {call.name for answer in answers for call in answer.tool_calls}
    called |= {name for answer in answers for name in re.findall(inline_call, answer.content)}
    if undefined := called - defined:
        # Some datasets describe their tools in the prompt.
        prompts = "\n".join(m.content for m in messages if m.role in ("system", "developer", "user"))
        issues[DataIssue.UNDEFINED_TOOL] += any(defined or name not in prompts for name in undefined)

    text_calls = (_OPENS_WITH_CALL.match(answer.content) for answer in answers if defined)
    issues[DataIssue.CALLS_AS_TEXT] += any(match and match[1] in defined for match in text_calls)
