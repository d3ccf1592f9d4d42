"""Data that already holds text which the chat template writes too, as Hermes's tool-calling sets do."""

import re
from dataclasses import replace

from app.config import Markers
from app.data.issues import DataIssue, Issues
from app.data.record import Conversation, Message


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
    listed = set(re.findall(r"""["']name["']\s*:\s*["']([^"']+)["']""", system))
    return bool(names) and listed >= set(names) and "parameters" in system


def _unwrapped(message: Message, markers: Markers) -> list[Message]:
    """A tool's message that is nothing but marked blocks becomes a message for each block."""
    opening, closing = markers.tool_response
    if message.role != "tool" or not message.content.lstrip().startswith(opening):
        return [message]
    *blocks, rest = (block.strip() for block in message.content.split(closing))
    if rest or not all(block.startswith(opening) for block in blocks):
        return [message]
    return [replace(message, content=block.removeprefix(opening).strip()) for block in blocks]
