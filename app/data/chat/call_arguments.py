"""Parse a tool call's arguments, which a template writes as JSON, as a Python-like list, or as tags.

Each parser starts at a position in the text, and returns the arguments and the position after them. It raises
ValueError if they are malformed. All take time in proportion to the length of the text.
"""

import ast
import json
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

# The made-up call from which a syntax is learnt has these arguments.
TEXT_KEY, TEXT, NUMBER_KEY, NUMBER = "zq2zq", "zq3zq", "zq4zq", 987654321

Parsed = tuple[dict[str, Any], int]
Parser = Callable[[str, int, Mapping[str, bool]], Parsed]
"""The mapping says of each key whose type is known whether its value is a string."""

_WORDS = {"True": "true", "False": "false", "None": "null", "(": "{", ")": "}"}
_QUOTED = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""


def learn_parser(written: str, text: str) -> tuple[Parser, int]:
    """Return the parser for the made-up call in `written`, whose string is `text`, and where its arguments begin."""
    head = written[: written.index(TEXT_KEY)]
    if bracket := re.search(r"[({]\s*[\"']?\Z", head):
        with suppress(ValueError):
            json_object(written, bracket.start())
            return lambda reply, at, _: json_object(reply, at), bracket.start()
        quote = written.partition(text)[2].partition(",")[0].strip()
        return _ListParser(quote), bracket.start()
    parser = _TagParser.of(written[len(head) :], text)
    return parser, head.rindex(parser.key_opening)


def json_object(text: str, at: int, strict: bool = True) -> Parsed:
    found, end = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=strict).raw_decode(text, at)
    if not isinstance(found, dict):
        raise ValueError("The value is not an object.")
    return found, end


def spaced(literal: str) -> str:
    """Return a regex for a template's literal text, in which white space may differ or be left out."""
    return r"\s*+".join(map(re.escape, re.split(r"\s+", literal)))


class _ListParser:
    """This parser reads `(a="x", b=1)` and `{a:<|"|>x<|"|>,b:1}` by translating them to JSON."""

    def __init__(self, quote: str) -> None:
        self._quote = quote
        own = "(?!)" if quote in "\"'" else rf"{re.escape(quote)}.*?{re.escape(quote)}"
        word = r"""(?P<word>[^"'<()\[\]{},:=]++)(?P<key>[:=])?"""
        self._token = re.compile(rf"\s*+(?:(?P<own>{own})|(?P<quoted>{_QUOTED})|(?P<mark>[()\[\]{{}},:])|{word})", re.S)

    def __call__(self, text: str, at: int, is_string: Mapping[str, bool]) -> Parsed:
        translated = []
        depth = 0
        while token := self._token.match(text, at):
            translated.append(self._as_json(token))
            at = token.end()
            depth += (token["mark"] in ("(", "[", "{")) - (token["mark"] in (")", "]", "}"))
            if depth == 0:
                return json_object(" ".join(translated), 0, strict=False)[0], at
        raise ValueError("The arguments are not closed.")

    def _as_json(self, token: re.Match[str]) -> str:
        if token["own"]:
            return json.dumps(token["own"][len(self._quote) : -len(self._quote)])
        if quoted := token["quoted"]:
            return json.dumps(_python_literal(quoted.replace("\n", "\\n"))) if quoted[0] == "'" else quoted
        word = (token["mark"] or token["word"]).strip()
        return f"{json.dumps(word)}:" if token["key"] else _WORDS.get(word, word)


@dataclass(frozen=True)
class _ValueTags:
    """A template writes `opening` between a key and its value, and `closing` after the value."""

    opening: str
    closing: str

    @classmethod
    def of(cls, written: str, key: str, value: str) -> "_ValueTags":
        opening, _, after = written.partition(key)[2].partition(value)
        if (closing := re.match(r"\s*(?:\S*?</|<)[^<>]*>", after)) is None:
            raise ValueError("The values are not closed by tags.")
        return cls(opening, closing[0].replace(key, TEXT_KEY))

    def unpadded(self, value: str) -> str:
        """Remove the white space that the template puts around a value. Any more belongs to the value."""
        before = self.opening.removeprefix(self.opening.rstrip())
        after = self.closing.removesuffix(self.closing.lstrip())
        return value.removeprefix(before).removesuffix(after)


@dataclass(frozen=True)
class _TagParser:
    """This parser reads `<parameter=a>x</parameter>` and its like. Some templates have other tags for a string."""

    key_opening: str
    string_tags: _ValueTags
    other_tags: _ValueTags
    key: re.Pattern[str]
    after_value: re.Pattern[str]
    """A value may hold its own closing tag. The tag closes it only where another key or the call's end follows."""

    @classmethod
    def of(cls, written: str, text: str) -> "_TagParser":
        string, other = _ValueTags.of(written, TEXT_KEY, text), _ValueTags.of(written, NUMBER_KEY, str(NUMBER))
        key_opening = written.partition(text + string.closing)[2].partition(NUMBER_KEY)[0].strip()
        openings = f"(?P<string>{spaced(string.opening.rstrip())})|{spaced(other.opening.rstrip())}"
        key = rf'\s*+{spaced(key_opening)}(?P<key>[^\n<>"/][^\n<>"]{{0,200}}?)(?:{openings})'
        end = re.match(r"\s*(\S*?>)", written.partition(str(NUMBER) + other.closing.replace(TEXT_KEY, NUMBER_KEY))[2])
        after_value = rf"\s*+(?:{spaced(key_opening)}|{re.escape(end[1]) if end else ''})"
        return cls(key_opening, string, other, re.compile(key), re.compile(after_value))

    def __call__(self, text: str, at: int, is_string: Mapping[str, bool]) -> Parsed:
        pairs = []
        while found := self.key.match(text, at):
            key = found["key"]
            tags = self.other_tags if found["string"] is None else self.string_tags
            closing = tags.closing.lstrip().replace(TEXT_KEY, key)
            end = text.index(closing, found.end())
            while not self.after_value.match(text, end + len(closing)):
                end = text.index(closing, end + 1)
            value = tags.unpadded(text[found.end() : end])
            pairs.append((key, _typed(value, True if tags != self.other_tags else is_string.get(key))))
            at = end + len(closing)
        return _without_repeats(pairs), at


def _typed(text: str, is_string: bool | None) -> Any:
    """Parse a value that stood between tags, which do not give its type.

    If the type is unknown, a scalar counts as one only when it is spelt as a template would spell it. So 3.10 is text.
    """
    for parse in () if is_string else (json.loads, _python_literal):
        with suppress(ValueError, RecursionError):
            value = parse(text)
            if is_string is False or isinstance(value, list | dict):
                return value
            return value if text in (json.dumps(value, default=repr), repr(value)) and value != str(value) else text
    return text


def _python_literal(text: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of an unknown escape, and keeps it
            return ast.literal_eval(text.strip())
    except (SyntaxError, TypeError, MemoryError) as error:
        raise ValueError("The value is not a Python literal.") from error


def _without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"The key {key} is given twice.")
        found[key] = value
    return found
