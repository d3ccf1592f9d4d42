"""Calls and text are read back out of an answer. benchmarks/calls.py does the same with vendors' templates."""

import functools
import random
import re

import pytest

from app.config import DatasetConfig, EvaluationConfig
from app.data.chat.calls import PROBE_TOOL, UNREADABLE
from app.data.chat.replies import ReplyReader
from app.data.record import Message, ToolCall
from app.generation.metrics import Attempt, build_metrics
from tests.helpers import TEMPLATES, template, tiny_tokenizer

# Each syntax is the Jinja for one call, of `name` with `args`. A pair's key and value are `k` and `v`.
_PAIRS = "{% for k, v in args.items() %}"
_VALUE = "{{ v if v is string else v | tojson }}"
_OBJECT = '{"name": {{ name | tojson }}, "arguments": {{ args | tojson }}}'
SYNTAXES = {
    "object": f"<tool_call>\n{_OBJECT}\n</tool_call>",
    "bare": _OBJECT.replace("arguments", "parameters"),
    "list": "{{ '[CALLS][' if loop.first else ', ' }}" + _OBJECT + "{{ ']' if loop.last }}",
    "keyed": "<|tools|>{{ {name: args} | tojson }}<|over|>",
    "named": "[CALLS]{{ name }}[ARGS]{{ args | tojson }}",
    "numbered": "<|begin|>functions.{{ name }}:{{ loop.index0 }}<|args|>{{ args | tojson }}<|over|>",
    "channel": " to=functions.{{ name }}<|channel|>commentary json<|message|>{{ args | tojson }}",
    "padded_tags": "<call>\n<function={{ name }}>{{ '\n' }}" + _PAIRS + "<parameter={{ k }}>\n" + _VALUE
    + "\n</parameter>\n{% endfor %}</function>\n</call>",
    "key_tags": "<call>{{ name }}" + _PAIRS + "<key>{{ k }}</key><value>" + _VALUE + "</value>{% endfor %}</call>",
    "typed_tags": '<invoke name="{{ name }}">' + _PAIRS + '<arg name="{{ k }}" text="{{ (v is string) | tojson }}">'
    + _VALUE + "</arg>{% endfor %}</invoke>",
    "python": "{{ '<|calls|>[' if loop.first else ', ' }}{{ name }}(" + _PAIRS
    + "{{ k }}={{ v | pprint if v is not string else v | tojson }}{{ ', ' if not loop.last }}{% endfor %})"
    + "{{ ']<|over|>' if loop.last }}",
    "own_quotes": "<|call>call:{{ name }}{{ '{' }}" + _PAIRS
    + "{{ k }}:{{ '<|q|>' + v + '<|q|>' if v is string else v | tojson }}"
    + "{{ ',' if not loop.last }}{% endfor %}}<call|>",
}  # fmt: skip
_TURNS = """{% for m in messages %}<|{{ m.role }}|>{% if m.thinking %}[MUSE]{{ m.thinking }}[/MUSE]{% endif %}\
{{ LEAD if m.role == 'assistant' and not m.tool_calls }}{{ m.content }}{% for c in m.tool_calls or [] %}\
{% set name, args = c.function.name, c.function.arguments %}CALL{% endfor %}<|end|>{% endfor %}\
{{ '<|assistant|>' if add_generation_prompt }}"""
WRITE_CALLS = [
    *SYNTAXES,
    *(path.stem for path in sorted(TEMPLATES.glob("*.jinja")) if "tool_calls" in path.read_text()),
]


@functools.cache
def reader_of(name):
    tokenizer, lead = tiny_tokenizer(None), "<|channel|>final<|message|>" if name == "channel" else ""
    own = name in SYNTAXES and _TURNS.replace("LEAD", repr(lead)).replace("CALL", SYNTAXES[name])
    tokenizer.chat_template = own or template(name)
    return ReplyReader(tokenizer, DatasetConfig(), tokenizer.convert_tokens_to_ids(["<|end|>", "<|im_end|>"]))


def written(reader, *calls, content=""):
    return reader.written(Message("assistant", content, tool_calls=calls), (PROBE_TOOL,))[0]


def scores(reader, metric, expected, generated, prompt="", pattern=None, **others):
    [function] = build_metrics(EvaluationConfig([metric], pattern), reader)
    return function(Attempt("here", {}, prompt, expected, generated, **others))


def score(reader, metric, *texts, **settings):
    return scores(reader, metric, *texts, **settings)[metric]


NAMES = ["f", "get.rain", "Get Weather", "allocate", "a-b_2", "météo"]
KEYS = ["city", "$filter", "max results", "a.b", "x-y", "größe", "name", "arguments"]
PIECES = [*'ab1 ,:=(){}[]"', "'", "\\", "\n", "    ", "é", "<b>", "</think>", "<think>", "</tool_call>", ", k=", "3.10"]
LIKE_OTHER_TYPES = ["3.0", "3.10", "007", "true", "None", "[1]", '"a"', ""]


def random_value(rng, pieces, depth=0):
    kind = rng.randrange(5 if depth == 2 else 7)
    if kind == 5:
        return [random_value(rng, pieces, depth + 1) for _ in range(rng.randrange(3))]
    if kind == 6:
        return {key: random_value(rng, pieces, depth + 1) for key in rng.sample(KEYS, rng.randrange(3))}
    text = "".join(rng.choices(pieces, k=rng.randint(1, 5)))
    number = rng.randint(-9, 99) + rng.choice([0, 0.25])
    return (text, text, rng.choice(LIKE_OTHER_TYPES), number, rng.choice([True, False, None]))[kind]


def changed(rng, value):
    """Return a value that differs a little from `value`, at any depth."""
    if isinstance(value, str):
        near = [f" {value}", f"{value}\n", f"{value}0", value[:-1], value.removesuffix(".0"), value.swapcase()]
        return rng.choice([other for other in near if other != value])
    if isinstance(value, dict):
        key = rng.choice([*value, "other"])
        rest = {own: item for own, item in value.items() if own != key}
        return value | {key: changed(rng, value.get(key))} if key == "other" or rng.random() < 0.8 else rest
    if isinstance(value, list):
        return [*value[:-1], changed(rng, value[-1])] if value else [0]
    return not value if isinstance(value, bool) else (value or 0) + 1


def random_cases(seed, count, pieces=PIECES):
    """Yield one or two calls, and the same calls with one argument changed."""
    rng = random.Random(seed)
    for _ in range(count):
        calls = [
            ToolCall(name, {key: random_value(rng, pieces) for key in rng.sample(KEYS, rng.randrange(4))})
            for name in rng.sample(NAMES, rng.randint(1, 2))
        ]
        yield calls, [*calls[:-1], ToolCall(calls[-1].name, changed(rng, calls[-1].arguments))]


@pytest.mark.parametrize("name", WRITE_CALLS)
def test_a_written_call_reads_back_equal_and_a_changed_one_does_not(name):
    reader = reader_of(name)
    for calls, others in random_cases(name, 25):
        if name in ("bare", "next_role"):  # the calls of one answer would run together
            calls, others = calls[-1:], others[-1:]
        text = written(reader, *calls)
        assert repr(reader.read(text, "", calls).calls) == repr(calls)
        assert score(reader, "tool_call", text, text, known_calls=calls) == 1
        assert score(reader, "tool_call", text, written(reader, *others), known_calls=calls) == 0


@pytest.mark.parametrize("name", WRITE_CALLS)
def test_a_damaged_call_is_a_wrong_call(name):
    reader = reader_of(name)
    text = written(reader, ToolCall("f", {"city": "Paris", "days": 2}))
    plain = written(reader, content="No call is needed (really).")
    cut = [text[:end] for end in range(text.index("city"), len(text.rstrip()))]
    for damaged in [*cut, text + "}]", text.replace("days", "city")]:
        assert reader.read(damaged, "").calls[-1].name == UNREADABLE
        assert score(reader, "tool_call", text, damaged) == score(reader, "tool_call", plain, damaged) == 0
    assert score(reader, "tool_call", plain, written(reader, content="Other words")) == 1
    assert score(reader, "tool_call", plain, written(reader, content="the the the"), stopped=False) == 0
    assert score(reader, "tool_call", text, text, stopped=False) == 0
    assert score(reader, "tool_call", text, f"<think>Perhaps {text}") == 0


@pytest.mark.parametrize("name", SYNTAXES)
def test_calls_are_read_after_reasoning_and_text(name):
    reader, call = reader_of(name), ToolCall("f", {"a": "<think>"})
    text = written(reader, call)
    assert reader.read(f"[MUSE]Perhaps {text}[/MUSE]Let me see. {text}", "").calls == [call]
    assert score(reader, "tool_call", text, f"[MUSE]Perhaps {text}") == 0


@pytest.mark.parametrize("name", ["named", "python", "own_quotes", "padded_tags", "object", "bare", "channel"])
def test_a_long_degenerate_answer_is_read(name):
    """A pattern that took quadratic time would need hours for these."""
    reader = reader_of(name)
    text = written(reader, ToolCall("f", {"a": "Paris"}))
    for start in (text.partition("Paris")[0], text[: text.index("Paris") + len('Paris")')]):
        for filler in ("a", "\n", '\\"', "{", "<"):
            assert reader.read(start + filler * 200_000 + "!", "").calls[-1].name == UNREADABLE


@pytest.mark.parametrize(
    ("expected", "generated", "right"),
    [("3.10", "3.1", 0), ("3.1", "3.10", 0), ("3.0", "3", 0), (3, "3.0", 1), (2.5, "2.50", 1), (True, "True", 1)],
)
def test_a_value_between_tags_has_the_type_that_the_data_gives_it(expected, generated, right):
    reader = reader_of("padded_tags")
    calls = [ToolCall("pin", {"version": value}) for value in (expected, generated)]
    assert score(reader, "tool_call", *(written(reader, own) for own in calls), known_calls=calls[:1]) == right


def test_a_value_may_hold_its_closing_tag():
    reader, call = reader_of("key_tags"), ToolCall("f", {"a": "x</value>y", "b": "z"})
    assert reader.read(written(reader, call), "").calls == [call]


def test_gpt_oss_may_name_the_channel_first():
    reader = reader_of("channel")
    text, plain = written(reader, ToolCall("f", {"a": 1})), written(reader, content="Hello")
    other = '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}'
    assert score(reader, "tool_call", text, other) == 1
    for wrong in (other, "<|channel|>commentary to=functions.f", "<|channel|>analysis to=python<|message|>1 + 1"):
        assert score(reader, "tool_call", plain, wrong) == 0


def test_json_with_a_name_is_not_a_call_without_its_parameters():
    reader, bob = reader_of("bare"), '{"name": "Bob", "age": 3}'
    assert scores(reader, "tool_call", bob, bob) == {"tool_call": 1, "tool_call_without_call": 1}
    assert score(reader, "tool_call", bob, bob.replace("3", "99")) == 0
    assert score(reader, "tool_call", written(reader, ToolCall("Bob", {})), bob) == 0


def call(name, arguments, key="arguments"):
    return f'<tool_call>{{"name": "{name}", "{key}": {arguments}}}</tool_call>'


F, G = call("f", '{"a": 1, "b": true}'), call("g", "{}")


@pytest.mark.parametrize(
    ("generated", "names", "right"),
    [
        (G + " and " + call("f", '{"b":true,"a":1.0}'), 1, 1),
        (f"<think>{call('h', '{}')}</think>{F}{G}", 1, 1),
        (call("f", '{"a": 1, "b": 1}') + G, 1, 0),
        (call("f", '{"a": "1", "b": true}') + G, 1, 0),
        (F, 0, 0),
        (F + G + "<tool_call>{", 0, 0),
        (F.removeprefix("<tool_call>") + G, 0, 0),
        (F + call("g", '{"all": true}', key="parameters"), 0, 0),
        (F + G.replace("{}}", "{}}}]"), 0, 0),
        (f"Well, <think>{F}{G}</think>", 0, 0),
        ("the the the", 0, 0),
    ],
)
def test_tool_call_scores_names_apart_from_arguments(generated, names, right):
    """This template writes no call, so the data spells them out."""
    expected = {"tool_call": right, "tool_call_with_call": right, "tool_call_names": names}
    expected |= {"tool_call_arguments": right} if names else {}
    assert scores(reader_of("forgetful"), "tool_call", F + G, generated) == expected


@pytest.mark.parametrize(
    ("generated", "settings", "right"),
    [
        ("<think>\nother\n</think>\n\n It is 42. ", {}, True),
        ("It is 42.", {}, True),
        ("It is 42.", {"stopped": False}, False),
        ("<think>It is 42.", {}, False),
        ("It is 42.", {"prompt": "Q<think>\n"}, False),
        ("It is not 41. </think>It is 42.", {}, False),
        ("Not 41, but 42", {}, False),
        ("Not 41, but 42", {"pattern": r"\d+"}, True),
        ("<think>42</think>None", {"pattern": r"\d+"}, False),
        ("It is 42, or 7", {"pattern": r"is (\d+)"}, True),
    ],
)
def test_exact_match_leaves_the_reasoning_out(generated, settings, right):
    expected = "<think>\n6 x 7\n</think>\n\nIt is 42."
    assert score(reader_of("forgetful"), "exact_match", expected, generated, **settings) == right


@pytest.mark.parametrize("name", ["channel", "reasoning_parts", "opens_with_field"])
def test_reasoning_in_the_templates_own_markers_must_end(name):
    reader = reader_of(name)
    expected, prompt = reader.written(Message("assistant", "#### 72", reasoning="Let me think"))
    other = expected.replace("Let me think", "maybe #### 72 but")
    for generated, right in ((other, 1), (re.sub(r"but.*", "but", other), 0)):
        assert score(reader, "exact_match", expected, generated, prompt, pattern=r"#### (\S+)") == right


@pytest.mark.parametrize(
    ("pattern", "expected", "right", "wrong"),
    [
        (r"-?\d+(\.\d+)?", "1.5", "It is 1.5.", "7.5"),
        (r"\d+(\.\d+)", "1.5", "So 1.5", "7.5"),
        (r"\d+(,\d{3})*", "1,234", "7 or 1,234", "9,234"),
        (r"(\d+)(,\d{3})*", "1,234,567", "= 1,234,567", "1,999,567"),
        (r"(\d+) ?/ ?(\d+)", "3/4", "3 / 4", "3/5"),
        (r"(-)?\d+", "-3", "Is -3", "-4"),
        (r"(-)?\$?(\d+)", "-3", "-$3", "3"),
        (r"(\$|€)\d+", "$5", "Pay $5", "$7"),
        (r"#### (\S+)", "2 + 70 #### 72", "#### 72", "72 #### 27"),
        (r"####\s*(\d+(\.\d+)?)", "#### 1.5", "####1.5", "#### 7.5"),
        (r"A: (\d+)|B: (\d+)", "A: 5", "B: 5", "B: 6"),
        (r"Step \d+: (\w+)", "Step 2: stir", "Step 3: stir", "Step 2: pour"),
        (r"is.*?(yes|no)", "It is, by 2, yes", "is yes", "is no"),
    ],
)
def test_a_group_selects_only_where_it_holds_the_whole_answer(pattern, expected, right, wrong):
    found = [score(reader_of("forgetful"), "exact_match", expected, own, pattern=pattern) for own in (right, wrong)]
    assert found == [1, 0]
