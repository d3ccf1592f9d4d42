"""Every field is read or named."""

import re

import pytest

from app.config import Columns, DatasetKind, TrainOn
from app.messages import UserError
from tests.helpers import chat, load, marked, pairs, template, tiny_tokenizer, write_lines

ALPACA = {"instruction": "i", "context": "c", "output": "o"}
COMPLETIONS = {"kind": DatasetKind.prompt_completion}


def test_a_column_is_named_with_its_count_and_the_setting_that_reads_it(masks):
    rows = [ALPACA | {"id": 1, "source_url": "u", "score": 3, "notes": ""}, ALPACA | {"context": None}, ALPACA]
    masks(*rows, kind=DatasetKind.alpaca)
    assert re.sub(r" \(at .*", "", masks.said).splitlines() == [
        "2 x column `context` is not read; to use it, add dataset.columns.input=context",
        "1 x column `score` is not read; to choose records by it, set dataset.filter",
        "Taken for bookkeeping, and not read: id, source_url.",
    ]
    [sample] = masks(*rows, kind=DatasetKind.alpaca, columns=Columns(input="context"), filter="score > 1")
    assert "### Input:\nc" in sample and set(masks.issues) == {"FILTERED", "BOOKKEEPING"}


def test_keys_of_messages_calls_and_parts_are_named_unless_the_template_reads_them(masks):
    call = {"name": "f", "kwargs": {"a": 1}}
    answer = {"content": [{"type": "text", "text": "a", "citations": [1]}], "tool_calls": [call], "mood": "x"}
    row = chat("f?", answer, "r", {"content": "b", "mood": "y", "reasoning": "t", "thinking": "t"})
    masks(row)
    named = ["1 x content part's key `citations`", "1 x message's key `mood`", "1 x tool call's key `kwargs`"]
    assert re.findall("(.*) is not read", masks.said) == named
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template("appending").replace("m.content }}", "m.content ~ m.mood }}")
    assert "«by<|im_end|>»" in masks(row, tokenizer=tokenizer)[0] and "mood" not in masks.said


def test_a_column_that_a_transform_reads_is_read(masks, tmp_path):
    (code := tmp_path / "t.py").write_text("def f(row):\n    return row | {'prompt': row['q']}")
    masks({"q": "q", "completion": "a", "more": "m"}, transform=f"{code}:f", **COMPLETIONS)
    assert re.findall("`(.*)` is not read", masks.said) == ["more"]


def test_a_field_is_named_once_for_all_splits_and_the_names_are_bounded(tmp_path, capsys):
    rows = [chat("q", "a") | {"gist": "g", f"k{number}x": "v"} for number in range(300)]
    load(write_lines(tmp_path / "d.jsonl", rows), split="train[2:]", eval_split="train[:2]")
    said = capsys.readouterr().err
    assert said.count("`gist`") == 1 and "298 x column `gist`" in said
    assert len(said.splitlines()) < 110 and "too many names" in said


@pytest.mark.parametrize("streaming", [False, True])
def test_a_column_name_that_no_record_has_is_an_error(tmp_path, streaming):
    path = write_lines(tmp_path / "d.jsonl", [{"instruction": "i", "output": "o"}] * 3 + [ALPACA])
    with pytest.raises(UserError, match="dataset.columns.input is contxt, and no record.*Did you mean context"):
        load(path, kind=DatasetKind.alpaca, columns=Columns(input="contxt"), streaming=streaming)
    assert load(path, kind=DatasetKind.alpaca, columns=Columns(input="context"), streaming=streaming)


def test_a_name_may_be_for_other_rows_or_for_another_source_of_a_blend(tmp_path):
    plain = write_lines(tmp_path / "plain.jsonl", [chat("q", "a")])
    path = write_lines(tmp_path / "d.jsonl", [chat("q", "a"), chat("q", "a") | {"sys": "S"}])
    assert len(load(path, columns=Columns(system="sys"), split="train[:1]").train) == 1
    assert len(load(plain, columns=Columns(system="sys"), eval_path=str(path)).train) == 1


def test_an_empty_reasoning_block_is_named_with_the_switch_that_removes_it(masks):
    masks(chat("q", "a"), template="forgetful")
    assert "empty reasoning block" in masks.said and "+dataset.template_kwargs.enable_thinking=false" in masks.said
    for fix in ({"template_kwargs": {"enable_thinking": False}}, {"train_on": TrainOn(reasoning=False)}):
        assert masks(chat("q", "a"), template="forgetful", **fix)[0].endswith("«a<|im_end|>»") and masks.issues == {}


def test_doubtful_answers(masks):
    def calling(name, **columns):
        return chat("q", {"tool_calls": [{"name": name}]}) | columns

    inline = chat("q", '<tool_call>{"name": "zap"}</tool_call>') | {"tools": [{"name": "f"}]}
    masks(calling("f", tools=[{"name": "f"}]), calling("zap", system="Call zap."))
    assert masks.issues == {}
    masks(
        calling("zap", tools=[{"name": "f"}]),
        calling("zap"),
        inline,
        chat("q", {"content": "a", "finish_reason": "length"}),
    )
    assert masks.issues == {"UNDEFINED_TOOL": 3, "CUT_OFF": 1}


@pytest.mark.parametrize(
    ("rows", "kind"),
    [
        ([chat("q" * size, "a", "r" * 99, "b") for size in (20, 40)], DatasetKind.chat),
        ([{"prompt": "q" * size, "chosen": "a", "rejected": "bb"} for size in (20, 40)], DatasetKind.preference),
        ([{"text": "q" * size} for size in (20, 40)], DatasetKind.text),
    ],
)
def test_when_nothing_fits_the_message_has_the_exact_lengths(masks, rows, kind):
    with pytest.raises(UserError) as refusal:
        masks(*rows, kind=kind, max_length=8)
    every, one = map(int, re.search(r"max_length=(\d+)\. The shortest needs (\d+)", str(refusal.value)).groups())
    for length, kept in ((every, 2), (every - 1, 1), (one, 1)):
        masks(*rows, kind=kind, max_length=length)
        assert len(masks.data.train) == kept
    with pytest.raises(UserError, match="Nothing is left"):
        masks(*rows, kind=kind, max_length=one - 1)


def saved(tmp_path, name, text, **settings):
    (path := tmp_path / name).write_text(text)
    corpus = load(path, **COMPLETIONS, **settings).train
    return [marked(tiny_tokenizer(), *pair) for pair in pairs(corpus)], corpus.parts[0].store.issue_counts.counts


@pytest.mark.parametrize("name", ["d.jsonl", "d.json"])
def test_a_number_is_trained_as_it_is_written(tmp_path, name):
    numbers = ["2.50", "1E2", "0.1", "12345678901234567890.5", "7"]
    text = "".join(f'{{"prompt": "q", "completion": {number}}}\n' for number in numbers)
    assert saved(tmp_path, name, text)[0] == [f"q«{number}<|im_end|>»" for number in numbers]


def test_tables_that_were_joined_or_have_an_open_quote(tmp_path):
    table = "\ufeffprompt,completion\nq,a\n"
    assert saved(tmp_path, "d.csv", table * 2) == (["q«a<|im_end|>»"] * 2, {"REPEATED_HEADER": 1})
    assert saved(tmp_path, "d.csv", "prompt, completion\nq, a\n") == (["q« a<|im_end|>»"], {"SPACED_CELLS": 1})
    assert saved(tmp_path, "d.tsv", 'prompt\tcompletion\nq\t"a\nr\t5"\n')[1] == {"SWALLOWED_ROWS": 1}
    assert saved(tmp_path, "d.tsv", 'prompt\tcompletion\nq\t"a\nb"\n') == (["q«a\nb<|im_end|>»"], {})


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("d.csv", "Sales\nprompt,completion\nq,a\n", "looks like a title, and line 2"),
        ("d.csv", "Sales,\nExported in May,\n,\nprompt,completion\nq,a\n", "looks like a title, and line 4"),
        ("d.json", '{"v": 1, "rows": [{"prompt": "q", "completion": "a"}]}', "wrapped in an object, under `rows`"),
        ("d.json", '{"prompt": ["q", "r"], "completion": ["a", "b"]}', "holds columns"),
        ("d.json", '{"x": {"prompt": "q", "completion": "a"}}', "each under a key of its own"),
        ("d.json", '{"columns": ["prompt", "completion"], "data": [["q", "a"]]}', "holds a table"),
        ("d.json", '{"prompt": {"0": "q"}, "completion": {"0": "a"}}', "holds columns"),
    ],
)
def test_a_file_of_another_shape_is_refused_with_the_cause(tmp_path, name, text, cause):
    with pytest.raises(UserError, match=cause) as refusal:
        saved(tmp_path, name, text)
    assert "skip_bad_records" not in str(refusal.value)
