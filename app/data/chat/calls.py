"""Reads tool calls back out of an answer, in the syntax that the chat template writes them in.

The syntax is learnt from one made-up call. Templates write a call in one of four ways:

    an object                <tool_call>{"name": "f", "arguments": {"a": "x", "b": 1}}
    a name, then an object   [TOOL_CALLS]f[ARGS]{"a": "x", "b": 1}
    a name, then tags        <function=f><parameter=a>x</parameter><parameter=b>1</parameter>
    a name, then a list      f(a="x", b=1), or call:f{a:<|"|>x<|"|>,b:1}
"""

import ast
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from app.data.record import ToolCall

_NAME, _TEXT_KEY, _TEXT, _NUMBER_KEY, _NUMBER, _ID = "zq1zq", "zq2zq", "zq3zq", "zq4zq", 987654321, "zq5zq0000"
PROBE_CALL = ToolCall(_NAME, {_TEXT_KEY: _TEXT, _NUMBER_KEY: _NUMBER}, _ID)
# Some templates write only a call's id, in which the data must then have the name.
NAMED_PROBE_CALL = ToolCall(_NAME, PROBE_CALL.arguments, f"functions.{_NAME}:0")
_PROPERTIES = {_TEXT_KEY: {"type": "string", "description": "x"}, _NUMBER_KEY: {"type": "integer", "description": "x"}}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": [_TEXT_KEY]}
PROBE_TOOL = {"type": "function", "function": {"name": _NAME, "description": "x", "parameters": _SCHEMA}}

MALFORMED = ToolCall("", {})
"""Stands for a call that begins and cannot be read."""

_JSON = json.JSONDecoder(strict=False)
_LAST_TAG = re.compile(r"(<[^<>]*>|\[[A-Z_]+\])(?:(?!<[^<>]*>|\[[A-Z_]+\]).)*\Z", re.S)
_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_WORDS = {"True": "true", "False": "false", "None": "null", "(": "{", ")": "}"}

Arguments = Callable[[str], Any]
"""From the text after a call's name. Raises ValueError if that is malformed."""


@dataclass(frozen=True)
class CallSyntax:
    read: Callable[[str], list[ToolCall]]

    @classmethod
    def of(cls, written: str) -> "CallSyntax | None":
        """From the answer that makes `PROBE_CALL`. None if it cannot be read back."""
        with suppress(ValueError, StopIteration):
            syntax = cls(_in_object(written) or _after_name(written))
            if [(call.name, call.arguments) for call in syntax.read(written)] == [(_NAME, PROBE_CALL.arguments)]:
                return syntax
        return None

    @classmethod
    def between(cls, opening: str) -> "CallSyntax":
        """JSON after a marker, for data that spells its calls out in the text."""
        return cls(lambda text: _read_objects(text, opening, "name", "arguments"))


def _objects(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """The outermost JSON objects, each with where it starts."""
    end = 0
    while (start := text.find("{", end)) >= 0:
        try:
            found, end = _JSON.raw_decode(text, start)
            yield start, found
        except (ValueError, RecursionError):
            end = start + 1


def _in_object(written: str) -> Callable[[str], list[ToolCall]] | None:
    for start, found in _objects(written):
        own = found.get("function", found)
        tag = _LAST_TAG.search(written[:start])
        opening = tag[1] if tag else ""
        if _NAME in own:
            return lambda text: _read_objects(text, opening, None, None)
        if _NAME in own.values():
            keys = [next(key for key in own if word in str(own[key])) for word in (_NAME, _TEXT)]
            return lambda text: _read_objects(text, opening, *keys)
    return None


def _read_objects(text: str, opening: str, name_key: str | None, arguments_key: str | None) -> list[ToolCall]:
    """Without keys, each object maps a name to its arguments."""
    calls = []
    for block in text.split(opening)[1:] if opening else [text]:
        own = []
        for _, found in _objects(block):
            found = found["function"] if isinstance(found.get("function"), dict) else found
            if name_key is None:
                own += [ToolCall(name, arguments) for name, arguments in found.items()]
            elif isinstance(found.get(name_key), str):
                arguments = found.get(arguments_key or "", {})
                own.append(ToolCall(found[name_key], _value(arguments) if isinstance(arguments, str) else arguments))
        calls += own or ([MALFORMED] if opening else [])
    return calls


def _after_name(written: str) -> Callable[[str], list[ToolCall]]:
    key = written.index(_TEXT_KEY)
    before, _, between = written[:key].rpartition(_NAME)
    before = before.rpartition(_NAME)[2]
    tag = _LAST_TAG.search(before)
    opening = before[tag.start() :] if tag else before
    if unclosed := re.search(r"<\w[^<>]*\Z", before):  # the name is an attribute
        opening = unclosed[0]
    arguments, first = _arguments(between, written[key:])
    name = rf"(?P<name>[\w.:/-]+?){_loosely(between[:first])}(?![\w.-])"
    if between[first:].startswith("("):  # in Python, each further call follows the one before
        head = re.compile(rf"(?:{_loosely(opening)}|(?<=\))\s*[,\n]\s*){name}(?=\()")
    else:
        head = re.compile(_loosely(opening) + name if opening else rf"(?:\A|(?<=>)){name}(?=\{{)")

    def read(text: str) -> list[ToolCall]:
        heads, calls = list(head.finditer(text)), []
        for match, following in zip(heads, [*heads[1:], None], strict=False):
            try:
                calls.append(ToolCall(match["name"], arguments(text[match.end() : following and following.start()])))
            except (ValueError, SyntaxError, RecursionError):
                calls.append(MALFORMED)
        return calls

    return read


def _arguments(between: str, rest: str) -> tuple[Arguments, int]:
    """`between` lies between the name and the first key, which `rest` begins with. Gives where in it they begin."""
    to_text, _, after_text = rest.removeprefix(_TEXT_KEY).partition(_TEXT)
    if bracket := re.search(r"[({]\s*[\"']?\Z", between):
        quote = after_text.partition(",")[0].strip()
        return lambda text: _bracketed(text, quote), bracket.start()
    first = between.rindex("<")
    key_opening, value_closing = between[first:], re.match(r"\S*?</[^<>]*>|\s*<[^<>]*>", after_text)
    if value_closing is None:
        raise ValueError("the values are not closed by tags")
    # An attribute may say a value's type, so only the brackets of what follows a key must be alike.
    to_value = "".join(rf"[^<>]*?{bracket}" for bracket in re.findall("[<>]", to_text))
    closing = re.escape(value_closing[0].strip()).replace(_TEXT_KEY, r"\1")
    pair = re.compile(rf"{_loosely(key_opening)}([\w.-]+){to_value}(.*?)({closing}|\Z)", re.S)

    def in_tags(text: str) -> dict[str, Any]:
        found = pair.findall(text)
        if not all(closed for *_, closed in found):
            raise ValueError("a value is not closed")
        return {key: _value(value) for key, value, _ in found}

    return in_tags, first


def _bracketed(text: str, quote: str) -> Any:
    """JSON, or a list of `key=value` or `key:value` with strings in this `quote`, which becomes JSON."""
    own = "(?!)" if quote in "\"'" else rf"{re.escape(quote)}.*?{re.escape(quote)}"

    def as_json(token: re.Match[str]) -> str:
        if token["own"]:
            return json.dumps(token["own"][len(quote) : -len(quote)])
        if token["quoted"]:
            return json.dumps(ast.literal_eval(token[0].replace("\n", "\\n"))) if token[0][0] == "'" else token[0]
        return f"{json.dumps(token['key'])}:" if token["key"] else _WORDS[token[0]]

    tokens = rf"(?P<own>{own})|(?P<quoted>{_QUOTED})|(?P<key>[^\W\d][\w.-]*)\s*[:=]|\b(?:True|False|None)\b|[()]"
    return _JSON.raw_decode(re.sub(tokens, as_json, text, flags=re.S).lstrip())[0]


def _value(text: str) -> Any:
    """Tags do not say whether a value is text."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text.strip())
    return text.strip()


def _loosely(literal: str) -> str:
    """A pattern for the template's own text, with any white space, any call's id and any count of the calls."""
    parts = re.split(rf"(\s+|{_ID}|\b\d+\b)", literal)
    wild = (r"\s*" if part.isspace() else r"[\w.:-]*" if part == _ID else r"\d+" for part in parts[1::2])
    return re.escape(parts[0]) + "".join(a + re.escape(b) for a, b in zip(wild, parts[2::2], strict=True))
