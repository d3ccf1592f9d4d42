"""Read tool calls back out of an answer, in the syntax that the chat template writes them in.

The syntax is learnt from made-up calls. Templates write a call in one of four ways:

    an object                <tool_call>{"name": "f", "arguments": {"a": "x", "b": 1}}</tool_call>
    a name, then an object   [TOOL_CALLS]f[ARGS]{"a": "x", "b": 1}
    a name, then tags        <function=f><parameter=a>x</parameter><parameter=b>1</parameter></function>
    a name, then a list      f(a="x", b=1), or call:f{a:<|"|>x<|"|>,b:1}

Reading is strict, as a server's is. All that the template writes before, between and after the calls must be there.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from app.data.chat.call_arguments import NUMBER, NUMBER_KEY, TEXT, TEXT_KEY, json_object, learn_parser, spaced
from app.data.record import ToolCall

_NAME, _ID = "zq1zq", "zq5zq0000"
PROBE_CALLS = [
    ToolCall(_NAME, {TEXT_KEY: text, NUMBER_KEY: NUMBER}, call_id)
    # Some templates enclose a string only if it has a `<`. Others write only a call's id, which must hold the name.
    for text in (f"{TEXT}<", TEXT)
    for call_id in (_ID, f"functions.{_NAME}:0")
]
_PROPERTIES = {TEXT_KEY: {"type": "string", "description": "x"}, NUMBER_KEY: {"type": "integer", "description": "x"}}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": [TEXT_KEY]}
PROBE_TOOL = {"type": "function", "function": {"name": _NAME, "description": "x", "parameters": _SCHEMA}}

UNREADABLE = ""
"""A call that cannot be parsed has this name. Its one argument, `text`, is the rest of the answer."""

_TAG = re.compile(r"<[^\s<>=]+[>=]?|\[/?[A-Z_]+\]")
_NAME_PATTERN = r'(?=\S)[^\n<>(){}\[\]"]{1,200}'
_BARE_CALL = (
    r'\{\s*+(?:"type":\s*+"function",\s*+)?"name"\s*+:\s*+"[^"]{0,200}+"\s*+,\s*+"(?:arguments|parameters)"\s*+:'
)
# Two families write a call in more ways than their templates do. Llama 3 may put a tag before it, and GPT-OSS may name
# the channel before the recipient.
_PYTHON_TAG = re.escape("<|python_tag|>")
_HARMONY_HEADER = re.compile(
    r"(?:(<\|channel\|>commentary) )?to=functions\.(?P<name>[^<\n]{1,200}?)(?(1)|<\|channel\|>commentary)"
    r" ?(?:<\|constrain\|>)?(?:json)?<\|message\|>"
)

Body = Callable[[re.Match[str], Sequence[ToolCall]], tuple[ToolCall, int]]
"""A body parser takes the match of a call's head and the known calls, and returns the call and where it ends."""


@dataclass(frozen=True)
class CallSyntax:
    opening: str
    """The template writes this text before the first call's name or object."""
    first_head: re.Pattern[str]
    next_head: re.Pattern[str]
    body: Body
    closing: str
    marker: re.Pattern[str]
    """Outside a call that was read, this pattern shows that the answer tried to make one."""

    @classmethod
    def of(cls, call: ToolCall, once: str, twice: str, plain: str, markers: Sequence[str]) -> "CallSyntax | None":
        """Learn the syntax from answers that make one of `PROBE_CALLS` once and twice. Return None if that fails.

        `plain` has the template's answers without a call. `markers` are the tags of calls that data spells out.
        """
        with suppress(ValueError, StopIteration):
            syntax, written = _learn(call, once.rstrip(), twice, plain, markers)
            if syntax.read(written) == [ToolCall(call.name, call.arguments)]:
                return syntax
        return None

    @classmethod
    def between(cls, markers: Sequence[str]) -> "CallSyntax":
        """Return the syntax of JSON objects between two markers, for data that spells out calls in its text."""
        written = f'{markers[0]} {{"name": "{_NAME}", "arguments": {{"{TEXT_KEY}": "{TEXT}"}}}} {markers[1]}'
        return _learn(PROBE_CALLS[-1], written, "", "", markers)[0]

    def read(self, text: str, known: Sequence[ToolCall] = ()) -> list[ToolCall]:
        """Return the calls in `text`, up to the first unreadable one. The `known` calls give the arguments' types."""
        text = text.strip()
        calls: list[ToolCall] = []
        at = 0
        while True:
            head = self.first_head.search(text, at)
            start = head.start() if head else len(text)
            if calls and self._is_left_over(text[at:start].strip()):
                return [*calls, _unreadable(text[at:])]
            if marker := self.marker.search(text, at, start):
                return [*calls, _unreadable(text[marker.start() :])]
            if head is None:
                return calls
            try:
                at = self._read_section(head, known, calls)
            except (ValueError, RecursionError):
                return [*calls, _unreadable(text[start:])]

    def start(self, text: str) -> int:
        """Return where the first call, or attempt at one, begins in `text`, or its length if it has none."""
        found = (pattern.search(text) for pattern in (self.first_head, self.marker))
        return min((match.start() for match in found if match), default=len(text))

    def outside(self, text: str, known: Sequence[ToolCall] = ()) -> str:
        """Return what `text` says beside its calls, all of which must be readable."""
        pieces = []
        at = 0
        while head := self.first_head.search(text, at):
            pieces.append(text[at : head.start()])
            at = self._read_section(head, known, [])
        return "\n".join(filter(None, map(str.strip, [*pieces, text[at:]])))

    def _read_section(self, first: re.Match[str], known: Sequence[ToolCall], calls: list[ToolCall]) -> int:
        """Append the calls that follow one opening to `calls`, and return the position after their closing."""
        head: re.Match[str] | None = first
        while head is not None:
            call, at = self.body(head, known)
            calls.append(call)
            head = self.next_head.match(first.string, at)
        if (closing := re.compile(rf"\s*+{_loosely(self.closing)}").match(first.string, at)) is None:
            raise ValueError("The calls are not closed.")
        return closing.end()

    def _is_left_over(self, text: str) -> bool:
        """Tell whether text after a call spoils it. Only a closing tag sets a call apart from what follows."""
        return bool(text) and (text[0] in '}]),"' or not _TAG.search(self.closing))


def _unreadable(text: str) -> ToolCall:
    return ToolCall(UNREADABLE, {"text": text.strip()})


def _learn(call: ToolCall, once: str, twice: str, plain: str, markers: Sequence[str]) -> tuple[CallSyntax, str]:
    """Return the syntax, and `once` with any opening that the prompt had written for it."""
    if (start := _object_start(once)) is not None:
        found, end = json_object(once, start)
        body = _object_body(found)
        second = twice.find("{", end)
    else:
        parse, start = learn_parser(once, call.arguments[TEXT_KEY])
        end = parse(once, start, {})[1]
        second = twice.find(once[start:end], end)

        def body(head: re.Match[str], known: Sequence[ToolCall]) -> tuple[ToolCall, int]:
            name = head["name"].strip()
            arguments, after = parse(head.string, head.end(), _string_keys(known, name))
            return ToolCall(name, arguments), after

        if _NAME not in once[:start]:
            raise ValueError("The template does not write the name before the arguments.")

    head, closing = once[:start], once[end:].strip()
    separator = twice[end:second] if second >= 0 and twice.startswith(once[:end]) else None
    if head.lstrip().startswith(_NAME) and separator:  # the prompt ends with the first call's opening
        head = separator
    opening = head.partition(_NAME)[0].strip()
    bracket = rf"\s*+(?={re.escape(once[start])})" if once[start] in "({" else ""
    # An opening that is no tag could be prose, unless it starts a line as it does in the template.
    line_start = r"(?<![^\n])" if head.startswith("\n") and not _TAG.match(opening) else ""

    first_head = line_start + _loosely(head.strip()) + bracket
    if header := _HARMONY_HEADER.fullmatch(head.strip()):
        first_head = header.re.pattern + bracket
    elif not head.strip():
        keys = "|".join(map(re.escape, found))
        first_head = rf"""(?:\A|{_PYTHON_TAG}\s*+)(?=\{{\s*+["'](?:{keys})["'])|(?:{_PYTHON_TAG})?(?={_BARE_CALL})"""
    next_head = "(?!)" if separator is None else rf"\s*+{_loosely(separator.strip())}{bracket}"

    tags = {tag for tag in _TAG.findall(f"{head} {closing}") if tag not in plain and _NAME not in tag} | set(markers)
    signs = [*map(_whole_word, sorted(tags)), _PYTHON_TAG, _BARE_CALL]
    if opening not in plain:
        signs.append(line_start + _whole_word(opening))
    marker = re.compile("|".join(signs))
    return CallSyntax(opening, re.compile(first_head), re.compile(next_head), body, closing, marker), head + once[
        start:
    ]


def _object_start(written: str) -> int | None:
    """Return the position of the JSON object that holds the made-up call's name, or None if there is none."""
    for bracket in re.finditer("{", written):
        with suppress(ValueError):
            if _NAME in str(json_object(written, bracket.start())[0]):
                return bracket.start()
    return None


def _object_body(example: dict[str, Any]) -> Body:
    """Return the parser for calls that are objects like `example`."""

    def unwrapped(found: dict[str, Any]) -> dict[str, Any]:
        return found["function"] if "function" in example and isinstance(found.get("function"), dict) else found

    own = unwrapped(example)
    keys = [] if _NAME in own else [next(key for key in own if own[key] == _NAME)]
    keys += [key for key in own if TEXT in str(own[key])] if keys else []

    def body(head: re.Match[str], known: Sequence[ToolCall]) -> tuple[ToolCall, int]:
        found, end = json_object(head.string, head.end())
        found = unwrapped(found)
        if not keys:  # the object maps the name to the arguments
            [(name, arguments)] = found.items()
        elif found.keys() <= {*own, "id", "type"}:
            name, arguments = (found.get(key, "") for key in keys)
        else:
            raise ValueError("The call has a key that the template does not write.")
        if isinstance(arguments, str):
            arguments, length = json_object(text := arguments.strip(), 0)
            arguments = arguments if length == len(text) else None
        if not (name and isinstance(name, str) and isinstance(arguments, dict)):
            raise ValueError("The call lacks its name or its arguments.")
        return ToolCall(name, arguments), end

    return body


def _string_keys(known: Sequence[ToolCall], name: str) -> dict[str, bool]:
    """Say of each argument of the tool whether any known call gives it a string."""
    is_string: dict[str, bool] = {}
    for key, value in (pair for call in known if call.name == name for pair in call.arguments.items()):
        is_string[key] = is_string.get(key, False) or isinstance(value, str)
    return is_string


def _loosely(literal: str) -> str:
    """Return a regex for the template's literal text that accepts any name, call id, call number and white space."""
    pattern = ""
    for part in re.split(rf"({_NAME}|{_ID}|\b\d+\b)", literal):
        if part == _NAME:
            pattern += "(?P=name)" if "(?P<name>" in pattern else f"(?P<name>{_NAME_PATTERN})"
        else:
            pattern += r"[\w.:-]{0,200}+" if part == _ID else r"\d++" if part.isdecimal() else spaced(part)
    return pattern


def _whole_word(literal: str) -> str:
    return spaced(literal) + (r"\b" if literal[-1:].isalnum() else "")
