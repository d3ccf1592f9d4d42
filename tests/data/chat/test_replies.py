"""Reading calls and text back out of an answer. benchmarks/calls.py does the same with vendors' templates."""

import re

import pytest

from app.config import DatasetConfig, EvaluationConfig
from app.data.chat.calls import MALFORMED, PROBE_CALL, CallSyntax
from app.data.chat.replies import ReplyReader
from app.training.evaluation.metrics import Attempt, build_metrics
from tests.helpers import tiny_tokenizer

# A call of NAME with the text x under a, and the value 7 under b.
SYNTAXES = [
    '<call>\n{"name": "NAME", "arguments": {"a": "x", "b": 7}}\n</call>',
    '{"name": "NAME", "parameters": {"a": "x", "b": 7}}',
    '[CALLS]NAME[ARGS]{"a": "x", "b": 7}',
    '<|begin|>functions.NAME:0<|args|>{"a": "x", "b": 7}<|end|>',
    "<call>\n<function=NAME>\n<parameter=a>\nx\n</parameter>\n<parameter=b>\n7\n</parameter>\n</function>\n</call>",
    "<call>NAME\n<key>a</key><value>x</value><key>b</key><value>7</value></call>",
    '<calls><invoke name="NAME"><arg name="a" text="true">x</arg><arg name="b" text="false">7</arg></invoke></calls>',
    '<|calls|>[NAME(a="x", b=7)]',
    "<|call>call:NAME{a:<|q|>x<|q|>,b:7}<call|>",
]


def spelt(syntax, name, text_key, text, other_key, other):
    words = {"NAME": name, "a": text_key, "x": text, "b": other_key, "7": str(other)}
    return re.sub(r"\b(NAME|a|x|b|7)\b", lambda word: words[word[0]], syntax)


@pytest.mark.parametrize("written", SYNTAXES)
def test_calls_are_read_in_the_syntax_of_one_example(written):
    syntax = CallSyntax.of(spelt(written, PROBE_CALL.name, *(x for pair in PROBE_CALL.arguments.items() for x in pair)))
    first, second = (
        spelt(written, "get.rain", "city", "Paris, k=(1)", "days", [1, 2]),
        spelt(written, "go", "to", "y", "n", 2.5),
    )
    assert [(call.name, call.arguments) for call in syntax.read(f"Let me see. {first}\n{second}")] == [
        ("get.rain", {"city": "Paris, k=(1)", "days": [1, 2]}),
        ("go", {"to": "y", "n": 2.5}),
    ]
    assert syntax.read("No call is needed (really).") == []
    assert syntax.read(first[: first.index("2]")]) in ([MALFORMED], [])


def score(metric, expected, generated, prompt="", **settings):
    reader = ReplyReader(tiny_tokenizer("forgetful"), DatasetConfig(), [2])
    [function] = build_metrics(EvaluationConfig([metric], **settings), reader).values()
    return function(Attempt("here", {}, prompt, expected, generated))


@pytest.mark.parametrize(
    ("generated", "settings", "right"),
    [
        ("<think>\nother\n</think>\n\n It is 42. ", {}, True),
        ("It is 42.", {}, True),
        ("<think>It is 42.", {}, False),
        ("It is 42.", {"prompt": "Q<think>\n"}, False),
        ("Not 41, but 42", {}, False),
        ("Not 41, but 42", {"pattern": r"\d+"}, True),
        ("<think>42</think>None", {"pattern": r"\d+"}, False),
        ("It is 42, or 7", {"pattern": r"is (\d+)"}, True),
    ],
)
def test_exact_match_leaves_the_reasoning_out(generated, settings, right):
    assert score("exact_match", "<think>\n6 x 7\n</think>\n\nIt is 42.", generated, **settings) == right


def call(name, arguments):
    return f'<tool_call>{{"name": "{name}", "arguments": {arguments}}}</tool_call>'


@pytest.mark.parametrize(
    ("generated", "right"),
    [
        (call("g", "{}") + " and " + call("f", '{"b":true,"a":1.0}'), True),
        (f"<think>{call('h', '{}')}</think>" + call("f", '{"a": 1, "b": true}') + call("g", "{}"), True),
        (call("f", '{"a": 1, "b": 1}') + call("g", "{}"), False),
        (call("f", '{"a": "1", "b": true}') + call("g", "{}"), False),
        (call("f", '{"a": 1, "b": true}'), False),
        (call("f", '{"a": 1, "b": true}') + call("g", "{}") + "<tool_call>{", False),
        ('{"name": "f", "arguments": {"a": 1, "b": true}}' + call("g", "{}"), False),
    ],
)
def test_tool_call_compares_names_and_parsed_arguments(generated, right):
    assert score("tool_call", call("f", '{"a": 1, "b": true}') + call("g", "{}"), generated) == right
