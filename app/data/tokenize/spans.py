"""Find spans of characters in a rendering, and the tokens that they cover."""

import os
import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from app.data.tokenize.encoder import BREAK, Encoded, Span


def blocks(text: str, markers: Iterable[str], already_open: bool = False) -> list[Span]:
    """Return each block's span, with its markers and the white space after it. An unclosed block runs to the end."""
    opening, closing = markers
    spans = []
    start = 0 if already_open else text.find(opening)
    while start >= 0:
        end = text.find(closing, start)
        end = len(text) if end < 0 else end + len(closing)
        spans.append((start, len(text) - len(text[end:].lstrip())))
        start = text.find(opening, end)
    return spans


def closed_blocks(text: str, markers: Iterable[str]) -> list[Span]:
    """Return the span of each block that has both of its markers, whether they are tokens or were escaped as text."""
    markers = list(markers)
    if markers[1][1:] not in text:
        return []
    opening, closing = (f"{re.escape(marker[0])}{BREAK}?{re.escape(marker[1:])}" for marker in markers)
    return [block.span() for block in re.finditer(f"{opening}(?:(?!{opening}).)*?{closing}", text, re.S)]


def without(text: str, spans: list[Span]) -> str:
    """Remove the spans from the text. They must be in order and must not overlap."""
    for start, end in reversed(spans):
        text = text[:start] + text[end:]
    return text


def changed(text: str, variant: str) -> Span:
    """Return the span of `text` in which it differs from `variant`."""
    start = len(os.path.commonprefix([text, variant]))
    return start, len(text) - len(os.path.commonprefix([text[start:][::-1], variant[start:][::-1]]))


def touched(tokens: Encoded, spans: Iterable[Span], first: int = 0) -> NDArray[np.bool_]:
    """Return a mask of the tokens, from `first` on, that have a character in one of the spans."""
    found = np.zeros(len(tokens.ids) - first, dtype=np.bool_)
    if spans := [(start, end) for start, end in spans if start < end]:
        starts, ends = np.array(tokens.spans[first:]).reshape(-1, 2).T
        for start, end in spans:
            found |= (starts < end) & (ends > start)
    return found
