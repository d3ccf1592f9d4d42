"""`dataset.system` and `dataset.prompt_template` give the samples of data that has those prompts written out."""

import re

import pytest

from app.cli.saved_settings import to_evaluate
from app.config import DatasetKind
from app.config.sources import DataSources
from app.data.prepare import prepare_data
from app.messages import UserError
from tests.helpers import ROOT, chat, configure, marked, pairs, tiny_tokenizer, train, write_lines

PLAIN = {"kind": DatasetKind.prompt_completion}
ALPACA = {"kind": DatasetKind.alpaca}
ARTICLE = {"Title": "T {x}", "body": 1.5, "new": True}
TEMPLATE = "{title}\n\n{body} {{{new}}}"
FILLED = "T {x}\n\n1.5 {true}"


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        (chat("q", "a"), {}),
        (chat("q", "a") | {"system": ""}, {}),
        ({"prompt": "q", "completion": "a"}, PLAIN | {"as_chat": True}),
        ({"instruction": "q", "output": "a"}, ALPACA | {"as_chat": True}),
    ],
)
def test_a_record_without_a_system_message_gets_one(masks, row, settings):
    assert masks(row, system="Be brief.", **settings) == masks(chat("q", "a", system="Be brief."))


def test_a_records_own_system_message_wins(masks):
    rows = [chat("q", "a", system="Own."), chat("r", "b") | {"system": "Column."}]
    assert masks(*rows, system="Be brief.") == masks(*rows)


@pytest.mark.parametrize("as_chat", [False, True])
@pytest.mark.parametrize(("answer", "settings"), [("completion", PLAIN), ("output", ALPACA)])
def test_a_template_makes_the_prompt(masks, answer, settings, as_chat):
    expected = masks({"prompt": FILLED, "completion": "a"}, as_chat=as_chat, **PLAIN)
    assert masks(ARTICLE | {answer: "a"}, prompt_template=TEMPLATE, as_chat=as_chat, **settings) == expected
    assert "UNREAD" not in masks.issues


def samples(*overrides):
    data = prepare_data(DataSources.of(configure(*overrides).dataset), tiny_tokenizer())
    corpora = {"train": data.train, **data.held_out}
    return {name: [marked(tiny_tokenizer(), *pair) for pair in pairs(corpus)] for name, corpus in corpora.items()}


def test_both_reach_each_side_of_a_pair(tmp_path):
    sides = {"chosen": "a", "rejected": "b"}
    raw = write_lines(tmp_path / "raw.jsonl", [ARTICLE | sides])
    written = write_lines(tmp_path / "written.jsonl", [{"prompt": FILLED, "system": "Be brief, please."} | sides])
    common = ["dataset=preference", "objective=dpo", "dataset.as_chat=true"]
    added = ["dataset.system=Be brief, please.", f"dataset.prompt_template={TEMPLATE}"]
    assert samples(*common, f"dataset.path={raw}", *added) == samples(*common, f"dataset.path={written}")


def test_the_sources_of_a_blend_inherit_what_applies_to_them(tmp_path):
    path = write_lines(tmp_path / "all.jsonl", [{"q": "x", "completion": "y", "text": "doc"} | chat("u", "v")])
    entries = (
        f"{{a:{{path:{path}}},b:{{path:{path},kind:chat,system:Other}},c:{{path:{path},kind:text,as_chat:false}}}}"
    )
    found = samples(
        *["dataset=prompt_completion", "dataset.as_chat=true", "dataset.system=Main", "dataset.prompt_template=Q {q}"],
        *[f"+dataset.blend={entries}", f"+dataset.eval_sets.held.path={path}"],
    )
    asked = [re.findall(r"Main|Other|Q x|oc", text) for text in found["train"] + found["held"]]
    assert asked == [["Main", "Q x"], ["Other"], ["oc"], ["Main", "Q x"]]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        *[
            (f"dataset=prompt_completion|dataset.prompt_template=Q {field}", "can only name columns")
            for field in ("{a.__class__}", "{a[0]}", "{a!r}", "{a:>999999999}", "{}", '{"a": 1}')
        ],
        ("dataset=prompt_completion|dataset.prompt_template={a", "cannot be read"),
        ("dataset=prompt_completion|dataset.prompt_template=fixed", "names no column"),
        ("dataset=prompt_completion|dataset.prompt_template={a}|dataset.columns.prompt=b", "Remove one"),
        ("dataset=chat|dataset.prompt_template={a}", "Add dataset=prompt_completion"),
        ("dataset=text|dataset.system=S", "has no messages"),
        ("dataset=alpaca|dataset.system=S", "dataset.as_chat=true"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        configure("dataset.path=x", *overrides.split("|"))


def test_a_record_that_does_not_suit_them_is_named(masks):
    with pytest.raises(UserError, match=r"data.jsonl:1.*no `body`, only: title, completion"):
        masks({"title": "t", "completion": "a"}, prompt_template="{title}{body}", **PLAIN)
    with pytest.raises(UserError, match="dataset.as_chat=true"):
        masks({"prompt": "q", "completion": "a"}, system="S", skip_bad_records=True, **PLAIN)


def test_a_spelt_line_break_gets_a_warning(capsys):
    configure("dataset=prompt_completion", "dataset.path=x", r"dataset.prompt_template={a}\n{b}")
    assert "a backslash and an n" in capsys.readouterr().err


def test_an_own_format_gets_the_system_message_as_its_argument():
    run = configure(f"dataset._target_={ROOT}/examples/tickets.py:read", "dataset.system=Old")
    assert (run.dataset.system, run.dataset.options) == (None, {"system": "Old"})
    assert to_evaluate(configure("dataset.system=New"), run, {"dataset.system"}).dataset.options == {"system": "New"}


@pytest.mark.long
def test_a_run_does_not_resume_with_another_system_message(tmp_path, qwen):
    path = write_lines(tmp_path / "chats.jsonl", [chat("q", "a"), chat("r", "b")])
    job = f"model.name_or_path={qwen} dataset=chat dataset.path={path} train.show_answers=0"
    train(tmp_path / "run", job, "train.max_steps=1")
    with pytest.raises(UserError, match='dataset.system \\(was null, is "S"\\)'):
        train(tmp_path / "run", job, "train.max_steps=2 dataset.system=S")
