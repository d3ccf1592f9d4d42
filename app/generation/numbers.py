"""This module finds the final number of an answer, as an exact fraction.

Where the answer ends in an expression, a range or a choice, it has no final number. Taking the last digits of `2^3`,
`3:30` or `5 or 6` would count a wrong answer as right.
"""

import re
import unicodedata
from fractions import Fraction

_MOST_CHARACTERS = 400
_CONTEXT = 60
_SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12, "dozen": 12}
_SUFFIXES = {"k": 10**3, "K": 10**3, "M": 10**6, "B": 10**9, "bn": 10**9}

# Each of these rewrites markup as plain text. They act in this order.
_REWRITES = [
    (r"<<[^<>\n]{0,200}>>", ""),  # GSM8K's calculator
    (r"<answer>", " answer: "),
    (r"</?[a-zA-Z]\w{0,20}>|[-=]>|\\(?:Right|right)arrow", " ; "),
    (r"\\(?:text\w{0,2}|math\w{2}|mbox)\s?\{([^{}]{0,200})\}", r" \1 "),
    (r"\\(?:left|right|displaystyle)\b|\\[!()\[\]]|\*\*(?!\d)|(?<![\d)])\*\*|`", ""),
    (r"\\[,;: ]|\\q?quad|~", " "),
    (r"\{,\}|,(?= {2}\d{3}\b) {2}", ","),
    (r"\\%", "%"),
    (r"\\approx|≈", "="),
    (r"\\times|\\cdot|[·×]", "*"),
    (r"\^\s?\{?\\circ\}?", "°"),
    (r"\\?[$€£¥₹]", ""),
    (r"[−–]", "-"),
    ("\u2044", "/"),
    (r"(?<=[\w}])(?=\\[dt]?frac)", " "),
    (r"\\[dt]?frac\s?(\d)(\d)", r"\1/\2"),
    (r"\\[dt]?frac\s?\{ ?(-?[\d.,]{1,200}) ?\}\s?\{ ?([\d.,]{1,200}) ?\}", r"\1/\2"),
    (r"(?<![a-zA-Z])([ckm]?m|ft|in|yd|mi|s|units?)(?: ?\^(?:[23]|\{[23]\})|[23])(?!\d)|\b(?:CO2|H2O)\b", r"\1"),
    (r"=(?=[-\d])", "= "),
    (r"[ \t]+", " "),
]
_LIST_ITEM = re.compile(r"^[# ]{0,8}\d{1,2}[.)] (?=\S)", re.MULTILINE)

_DIGITS = r"(?:\d{1,3}(?: \d{3})+(?![\d/,])(?:\.\d+)?|\d+(?:[.,]\d+)*|(?<![\w.)])\.\d+)"
_NUMBER = re.compile(
    rf"(?:(?P<whole>\d+) (?:and )?(?=\d+/\d))?(?P<top>{_DIGITS})(?: ?/ ?(?P<bottom>{_DIGITS}))?"
    r"(?:[eE](?P<power>[-+]?\d+)| ?[*x] ?10 ?\^ ?[{(]?(?P<tens>[-+]?\d+)[})]?)?"
    rf"(?:(?P<suffix>{'|'.join(_SUFFIXES)})\b|(?P<scales>(?:[ -]?(?i:{'|'.join(_SCALES)})s?\b)+))?"
)
_WELL_FORMED = re.compile(r"(?:(?!0)\d{1,3}(?:[, ]\d{3})+|\d{1,2}(?:,\d\d)+,\d{3}|\d*)(?:\.\d+)?")
_MINUS = re.compile(r"(?:(?<![\w)}%])-|(?<=[=:{] )- |(?<=\{)- |(?<=\bis )- |\b(?:negative|minus) )\Z", re.IGNORECASE)
# What stands before or after a number can make it a part of something larger.
_JOINED_BEFORE = re.compile(
    r"(?:[A-Za-z_]-?|\d[.,:]?|(?<!\n)[+*/^÷±√<>≠≤≥] ?[({]?|\^\{ ?|\}\{ ?|\\(?!boxed|fbox)[a-zA-Z]+(?:\[\d+\])? ?[({]? ?"
    r"|\b(?:sqrt|log|ln|exp|sin|cos|tan|root of) ?\(?|[\d)}] ?[-x] ?|\d |\d%?, |\b[a-z] - |!= ?"
    r"|[\d}]%?(?: [a-z]+)?,? (?:or|to|out of|plus|minus|times|divided by|over) (?:maybe |perhaps |possibly )?"
    r"|[\d}]%? and |(?:\bnot|n't|\bnever|\b(?:less|more|fewer|greater) than) (?:be |equal to )?)\Z"
)
_JOINED_AFTER = re.compile(
    r"[.,:/]\d|[a-z]?\d|[a-cinxyz]\b|\.?\\(?!boxed|end|n\b)[a-z]| ?(?:[π√^=]|\\(?:pi|sqrt|[dt]?frac|div|pm)|pi\b)"
    r"| (?:halves|thirds|(?:four|fif|six|seven|eigh|nin|ten|hundred|thousand)ths)\b"
    r"|\) ?\^| ?[-+*/x÷±] ?[(\\]?\d| ?[-+*/] ?[a-z]\b| (?:squared|cubed|factorial|and a (?:half|quarter|third))\b"
    r"|%?(?: [a-z]+)?,? (?:or|to|out of|plus|minus|times|divided by|over) (?:maybe |perhaps |possibly )?-?\d"
    r"|%?(?:,| and) -?\d| is (?:wrong|incorrect|not)\b"
)

_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
_STATEMENT = re.compile(
    r"(?:####|\banswer(?: is| would be| should be| ?[:=]):?)\s{0,4}(?:about |approximately )?", re.I
)
_CORRECTION = re.compile(r"\b(?:wait|actually|correction|mistake|wrong|incorrect|instead|sorry|oops|no,)", re.I)
_SENTENCE_END = re.compile(r"[.!?。](?!\d)|\n|\Z")
_DESCRIPTION = re.compile(
    r"(?: (?!(?:so|and|or|but|then|thus|hence|which|is|are|total|\w+ing|gives?|makes?|leaves?)\b)[a-zA-Z\d]+){0,12}"
    r" (?:for|in|of|after|over|during|within|at|on|per|with|from|the|those|these|his|her|their|last|first|all) "
)
_UNIT_WORDS = 3


def final_number(answer: str) -> Fraction | None:
    """Return the number that an answer states last as its result, or else its last number."""
    text = _plain(answer)
    numbers = {match.start(): match for match in _NUMBER.finditer(text)}
    if not numbers:
        return None
    last = numbers[max(numbers)]
    box = _last(_BOX, text)
    statements = [(match, _opening_number(text, match.end(), numbers)) for match in _STATEMENT.finditer(text)]
    stated = next((number for _, number in reversed(statements) if number is not None), None)
    if box is not None and (stated is None or box.start() > stated.start()):
        value, end = _boxed(text, box, numbers)
    elif stated is not None and _is_result(text, stated, last):
        value, end = _value(text, stated), stated.end()
    elif stated is None and statements and statements[-1][0].start() > last.start():
        return None  # the answer is stated in words
    else:
        return _value(text, _equation_result(text, last, numbers) or last)
    return _value(text, last) if _CORRECTION.search(text, end, last.start()) else value


def _plain(text: str) -> str:
    """Rewrite LaTeX, Markdown and typographic characters as plain text."""
    text = re.sub("[⁻⁰¹²³⁴-⁹]+", r"^\g<0>", re.sub(r"(?<=\d)[¼-¾⅐-⅞]", r" \g<0>", text))
    text = unicodedata.normalize("NFKC", text)
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    unnumbered, items = _LIST_ITEM.subn("; ", text)
    return unnumbered if items > 1 else text


def _last(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    return next(reversed(list(pattern.finditer(text))), None)


def _opening_number(text: str, start: int, numbers: dict[int, re.Match[str]]) -> re.Match[str] | None:
    return numbers.get(start + 1 if text.startswith("-", start) else start)


def _is_result(text: str, stated: re.Match[str], last: re.Match[str]) -> bool:
    """Tell a stated result from the first number of a solution, as in `Answer: 16 eggs are laid in a day, so…`."""
    ending = _SENTENCE_END.search(text, stated.end())
    rest = text[stated.end() : ending.start() if ending else None]
    if _value(text, stated) is None or "=" in rest.partition("(")[0]:
        return False
    return last.start() < stated.end() + len(rest) or len(rest.split()) <= _UNIT_WORDS


def _equation_result(text: str, last: re.Match[str], numbers: dict[int, re.Match[str]]) -> re.Match[str] | None:
    """Return the last equation's result if the last number only describes it, as in `= 9 points in 40 minutes`.

    The closing sentence may also repeat the result, as in `= 9. So he scored 9 points in 40 minutes`.
    """
    sign = text.rfind("= ", 0, last.start())
    if sign < 0 or (result := _opening_number(text, sign + 2, numbers)) is None:
        return None
    value = _value(text, result)
    near = [number for at, number in numbers.items() if max(sign, last.start() - 2 * _CONTEXT) < at < last.start()]
    described = (number for number in near if _DESCRIPTION.fullmatch(text, number.end(), last.start()))
    return next((number for number in described if value is not None and _value(text, number) == value), None)


def _boxed(text: str, box: re.Match[str], numbers: dict[int, re.Match[str]]) -> tuple[Fraction | None, int]:
    """Return the one number in a box, and where the box ends. A box that is one of several choices has no number."""
    end = text.find("}", box.end())
    inside = text[box.end() : end]
    while end >= 0 and inside.count("{") > inside.count("}") and len(inside) < _MOST_CHARACTERS:
        end = text.find("}", end + 1)
        inside = text[box.end() : end]
    start = box.end() + inside.rfind("=") + 1
    found = [number for at, number in numbers.items() if start <= at < end]
    is_choice = re.search(r"\} ?(?:,|,? ?(?:or|and)) ?\Z", text[max(box.start() - _CONTEXT, 0) : box.start()])
    return (_value(text, found[0]) if len(found) == 1 and not is_choice else None), max(end, box.end())


def _value(text: str, number: re.Match[str]) -> Fraction | None:
    """Return a number's value, or None if it is malformed, too large or only a part of an expression."""
    before = text[max(number.start() - _CONTEXT, 0) : number.start()]
    minus = _MINUS.search(before)
    if _JOINED_BEFORE.search(before[: minus.start()] if minus else before) or _JOINED_AFTER.match(text, number.end()):
        return None
    if minus and re.search(r"\d(?: [a-z]+)? ?\Z", before[: minus.start()]) and not minus[0].startswith("-"):
        return None  # a subtraction in words
    parts = [number["top"], number["bottom"] or "1"]
    if len(number[0]) > _MOST_CHARACTERS or not all(map(_WELL_FORMED.fullmatch, parts)):
        return None
    top, bottom = (Fraction(re.sub("[, ]", "", part)) for part in parts)
    power = int(number["power"] or number["tens"] or 0)
    if not bottom or abs(power) > _MOST_CHARACTERS:
        return None
    value = (int(number["whole"] or 0) + top / bottom) * Fraction(10) ** power * _SUFFIXES.get(number["suffix"], 1)
    for word in re.findall("|".join(_SCALES), (number["scales"] or "").lower()):
        value *= _SCALES[word]
    return -value if minus else value
