"""Find out what a chat template does, by rendering small made-up conversations through it.

Each message's text is a unique word, so whatever lies between two of the words was written by the template. With Q and
A for the words, a ChatML template gives:

    the question alone         <|im_start|>user\\nQ<|im_end|>\\n
    with a generation prompt   <|im_start|>user\\nQ<|im_end|>\\n<|im_start|>assistant\\n
    with its answer            <|im_start|>user\\nQ<|im_end|>\\n<|im_start|>assistant\\nA<|im_end|>\\n

The second adds the assistant's header. In the third, `<|im_end|>` after A is the stop token and `\\n` is its trailer.
A further question, a tool call and its result show whether those change any of this.
"""

import itertools
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from app.data.chat.template import NO_TEXT, MessageStyle, Renderer
from app.data.record import BadRecord, Message, ToolCall

# No template contains or alters these words.
QUESTION, ANSWER, THOUGHT, FOLLOW_UP = "Zq1zq", "Zq2zq", "Zq3zq", "Zq4zq"
_VALUE, _RESULT, _PURPOSE = "Zq5zq", "Zq6zq", "Zq7zq"

FIRST_QUESTION, SECOND_QUESTION = Message("user", QUESTION), Message("user", FOLLOW_UP)
_REPLY = Message("assistant", ANSWER)
_CALL = Message("assistant", tool_calls=(ToolCall("probe", {"text": _VALUE}, "call00000"),))
_CALL_RESULT = Message("tool", _RESULT, extra={"tool_call_id": "call00000", "name": "probe"})
_REASONING_SWITCHES = ("enable_thinking", "thinking")
_SCHEMA = {"type": "object", "properties": {"text": {"type": "string", "description": "x"}}, "required": ["text"]}
_TOOL = {"type": "function", "function": {"name": "probe", "description": _PURPOSE, "parameters": _SCHEMA}}


@dataclass(frozen=True)
class Ending:
    stop: str | None = None
    """Generation stops at this token."""
    missing: str = ""
    """Some templates write this text, which ends with the stop token, only once another message follows."""
    trailer: str = ""
    """The template writes this text after the stop token."""


@dataclass(frozen=True)
class PromptDivergence:
    """A generation prompt and the rendering of a finished turn may differ after a common prefix."""

    opener: str = ""
    """The generation prompt continues with this text after the common prefix."""
    lead: str = ""
    """The finished turn has this text between the common prefix and the answer's content."""


@dataclass(frozen=True)
class TemplateTraits:
    style: MessageStyle
    assistant_header: str
    """The generation prompt adds this text."""
    text_ending: Ending
    call_ending: Ending
    last_turn: PromptDivergence
    earlier_turn: PromptDivergence
    earlier_stop: str | None
    """This token closes an answer once another message follows it."""
    keeps_tools: bool
    keeps_calls: bool
    reasoning_switch: str | None
    """Setting this template variable to false turns reasoning off. It is None if no switch changes the prompt."""


def probe_exchange(render: Renderer) -> tuple[str, str]:
    """Return the rendering of one question and its answer, and the part of it that follows the answer's text."""
    rendered = replace(render, style=_text_style(render))([FIRST_QUESTION, _REPLY])
    if ANSWER not in rendered:
        raise BadRecord("the chat template does not write an assistant's `content`")
    return rendered, _between(rendered, ANSWER)


def probe_template(
    render: Renderer, controls: re.Pattern[str], stops: Collection[str], markers: tuple[str, str], source: str
) -> TemplateTraits:
    """Probe the template. The model is known to stop on the tokens in `stops`, and `markers` enclose reasoning."""
    render = replace(render, tools=[_TOOL] if render.tools else [])
    render = replace(render, style=_message_style(render, markers, source))
    prompt = render([FIRST_QUESTION], prompt=True)
    last, after_answer = probe_exchange(render)
    earlier = _attempt(render, [FIRST_QUESTION, _REPLY, SECOND_QUESTION], prompt=True)
    called = _attempt(render, [FIRST_QUESTION, _CALL])
    answered = _attempt(render, [FIRST_QUESTION, _CALL, _CALL_RESULT], prompt=True)

    after_earlier_answer = _between(earlier, ANSWER, FOLLOW_UP)
    text_ending = _text_ending(after_answer, after_earlier_answer, _between(prompt, QUESTION), controls, stops)
    call_ending = text_ending
    if _VALUE in called:
        followed = _between(answered, _VALUE, _RESULT)
        call_ending = _call_ending(_between(called, _VALUE), followed, text_ending, controls)
    closers = controls.findall(after_earlier_answer)
    return TemplateTraits(
        style=render.style,
        assistant_header=_assistant_header(_attempt(render, [FIRST_QUESTION]), prompt),
        text_ending=text_ending,
        call_ending=call_ending,
        last_turn=_divergence(prompt, last, controls),
        earlier_turn=_divergence(prompt, earlier, controls),
        earlier_stop=closers[0] if closers and text_ending.stop not in closers else text_ending.stop,
        keeps_tools=_PURPOSE in prompt,
        keeps_calls=not called or _VALUE in called,  # a template that refuses calls loses nothing silently
        reasoning_switch=_reasoning_switch(render, prompt),
    )


def _attempt(render: Renderer, messages: Sequence[Message], prompt: bool = False) -> str:
    try:
        return render(messages, prompt)
    except BadRecord:
        return ""


def _between(text: str, after: str, before: str | None = None) -> str:
    rest = text.rpartition(after)[2] if after in text else ""
    return rest if before is None else rest.partition(before)[0]


def _assistant_header(question: str, prompt: str) -> str:
    """Return what the generation prompt adds or, if a template always opens the turn, all text after the question."""
    added = prompt[len(os.path.commonprefix([question, prompt])) :] if question else ""
    return added or _between(prompt, QUESTION)


def _text_style(render: Renderer) -> MessageStyle:
    """Return the renderer's style, with text as parts if the template writes it only in that form."""
    for style in (render.style, replace(render.style, text_as_parts=True)):
        text = _attempt(replace(render, style=style), [FIRST_QUESTION, _REPLY])
        if QUESTION in text and ANSWER in text:
            return style
    return render.style


def _message_style(render: Renderer, markers: tuple[str, str], source: str) -> MessageStyle:
    def styled(style: MessageStyle, *messages: Message) -> str:
        return _attempt(replace(render, style=style), [FIRST_QUESTION, *messages])

    style = _text_style(render)
    if render.tools and _PURPOSE not in styled(style) and _PURPOSE in styled(replace(style, bare_tools=True)):
        style = replace(style, bare_tools=True)
    for as_json, empty in itertools.product((False, True), NO_TEXT):
        candidate = replace(style, arguments_as_json=as_json, no_text=empty)
        text = styled(candidate, _CALL)
        # A template that wants a JSON string prints an object in Python's spelling.
        if _VALUE in text and str(_CALL.tool_calls[0].arguments) not in text:
            style = candidate
            break
    parts = replace(style, results_as_parts=True)
    if _RESULT not in styled(style, _CALL, _CALL_RESULT) and _RESULT in styled(parts, _CALL, _CALL_RESULT):
        style = parts
    has_field = any(THOUGHT in styled(style, replace(turn, reasoning=THOUGHT)) for turn in (_REPLY, _CALL))
    writes_block = markers[1] in _between(styled(style, _REPLY), QUESTION)
    if has_field or writes_block:
        return style
    if markers[0] in source:
        return replace(style, inline_reasoning=markers)
    as_part = replace(style, reasoning_as_part=True)
    text = styled(as_part, replace(_REPLY, reasoning=THOUGHT))
    # A template that does not know parts prints the list, with the word in quotes.
    return as_part if ANSWER in text and re.search(f"""(?<!["']){THOUGHT}""", text) else style


def _reasoning_switch(render: Renderer, prompt: str) -> str | None:
    for name in _REASONING_SWITCHES:
        switched = replace(render, variables=render.variables | {name: False})
        if _attempt(switched, [FIRST_QUESTION], prompt=True) not in ("", prompt):
            return name
    return None


def _text_ending(
    last: str, earlier: str, after_question: str, controls: re.Pattern[str], stops: Collection[str]
) -> Ending:
    """Infer how an answer ends from the text after it as the `last` message and as an `earlier` message."""
    written = controls.findall(last)
    if not written:
        marker = controls.search(earlier)
        if marker is None:
            return Ending()
        return Ending(marker[0], missing=earlier[: marker.end()].removeprefix(last))
    common = shared_prefix(last, earlier, controls)
    shared = controls.findall(last[:common])
    rest = controls.sub(lambda token: "" if token[0] in stops else token[0], last[common:])
    # If the template always opens the next turn, the answer ends as the user's message did.
    ending_turns = [token for token in shared if token in after_question] if rest.strip() else []
    known = [token for token in shared or written if token in stops]
    stop = (known or ending_turns or shared[-1:] or written[-1:])[0]
    return Ending(stop, trailer=last.partition(stop)[2])


def _call_ending(last: str, followed: str, text: Ending, controls: re.Pattern[str]) -> Ending:
    if text.stop is None:
        return text
    body = last.removesuffix(text.trailer)
    if text.stop in body:
        return Ending(text.stop, trailer=last[body.rindex(text.stop) + len(text.stop) :])
    if body != last and (opener := controls.search(text.trailer)):  # the next turn begins at once
        return Ending(opener[0], trailer=text.trailer[opener.end() :])
    marker = controls.search(followed, len(last)) if followed.startswith(last) else None
    written = controls.findall(last)
    if marker and (text.missing or not written):
        return Ending(marker[0], missing=followed[len(last) : marker.end()])
    return Ending(written[-1], trailer=last.rpartition(written[-1])[2]) if written else text


def _divergence(prompt: str, rendered: str, controls: re.Pattern[str]) -> PromptDivergence:
    prompt, turn = _between(prompt, QUESTION), _between(rendered, QUESTION, ANSWER)
    common = shared_prefix(prompt, turn, controls)
    return PromptDivergence(prompt[common:], turn[common:])


def shared_prefix(one: str, other: str, controls: re.Pattern[str]) -> int:
    """Return the length of the common prefix, shortened so that it splits no control token."""
    length = len(os.path.commonprefix([one, other]))
    tokens = (token for text in (one, other) for token in controls.finditer(text, max(length - 128, 0), length + 128))
    return min((token.start() for token in tokens if token.start() < length < token.end()), default=length)
