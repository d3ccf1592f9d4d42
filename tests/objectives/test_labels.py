"""Labelled records, as people write them, and what the preview says about them."""

import numpy as np
import pytest

from app import api
from app.data.sample import Sample
from app.messages import UserError
from app.objectives.kto import _joined
from tests.helpers import chat, marked, read_lines, save_tiny, tiny_tokenizer, write_lines


@pytest.fixture
def previewed(tmp_path, qwen, capsys, monkeypatch):
    """Return the dumped samples. `previewed.said` then has the output."""
    monkeypatch.setenv("COLUMNS", "2000")

    def of(rows, words, model=qwen):
        path = tmp_path / ("data.csv" if isinstance(rows, str) else "data.jsonl")
        path.write_text(rows) if isinstance(rows, str) else write_lines(path, rows)
        dump = tmp_path / "dump.jsonl"
        api.preview([f"model.name_or_path={model}", f"dataset.path={path}", f"preview.dump={dump}", *words.split()])
        of.said = "".join(capsys.readouterr())
        return read_lines(dump)

    return of


def labels(samples):
    return [sample["fields"]["label"] for sample in samples]


def test_feedback_is_spelt_in_many_ways_and_its_balance_is_reported(previewed):
    spellings = [True, 1, "TRUE", "Yes", " yes", "1", 1.0, "1.0", False, 0, "False", "NO"]
    rows = [{"prompt": f"Q{at}", "completion": "A", "label": own} for at, own in enumerate(spellings)]
    table = "prompt,completion,good\n" + "".join(f"Q{at},A,{own}\n" for at, own in enumerate(spellings))
    from_json = previewed(rows, "dataset=feedback objective=kto")
    assert labels(from_json) == [True] * 8 + [False] * 4
    assert "8 answers are desirable, and 4 undesirable" in previewed.said and "although" not in previewed.said
    assert "desirable_weight from 0.5 to 0.667, or objective.undesirable_weight from 1.5 to 2" in previewed.said
    assert previewed(table, "dataset=feedback dataset.columns.label=good") == from_json
    previewed(rows, "dataset=feedback objective=kto objective.undesirable_weight=2")
    assert "To even them out" not in previewed.said


@pytest.mark.parametrize(
    ("label", "named"), [("maybe", "'maybe'"), (2, "2"), (-1, "-1"), (0.5, "0.5"), ([1], "a list")]
)
def test_any_other_feedback_is_named(previewed, label, named):
    with pytest.raises(UserError, match=rf"data.jsonl:1: `label` should be true or false .*, and is {named}"):
        previewed([{"prompt": "Q", "completion": "A", "label": label}], "dataset=feedback objective=kto")


def test_feedback_judges_the_last_answer_alone(previewed):
    [sample] = previewed([chat("One", "first", "Two", "second") | {"label": False}], "dataset=feedback objective=kto")
    text = marked(tiny_tokenizer(), sample["input_ids"], sample["labels"])
    assert text.count("«") == 1 and text.endswith("second<|im_end|>»")


def test_a_mismatched_answer_is_cut_at_the_length_limit():
    one, other = (Sample(np.arange(start, start + 6), np.arange(6) >= prompt) for start, prompt in ((10, 4), (20, 1)))
    assert _joined(one, other, 6).labels.tolist() == [-100] * 4 + [21, 22]
    assert _joined(other, one, 6).input_ids.tolist() == [20, 14, 15]


def test_classes_are_the_same_in_json_and_csv_and_numbers_are_in_order(previewed):
    spellings = [10, "2", 2.0, " 10 ", "-1"]
    rows = [{"text": f"T{at}", "label": own} for at, own in enumerate(spellings)]
    table = "text,label\n" + "".join(f"T{at},{own}\n" for at, own in enumerate(spellings))
    from_json = previewed(rows, "dataset=labelled objective=classify")
    assert labels(from_json) == ["10", "2", "2", "10", "-1"] and "one for -1, 2, 10" in previewed.said
    assert previewed(table, "dataset=labelled") == from_json
    assert labels(previewed([{"text": "T", "label": "cafe\u0301"}], "dataset=labelled")) == ["caf\u00e9"]
    with pytest.raises(UserError, match="should name a class"):
        previewed([{"text": "T", "label": 0.7}], "dataset=labelled")


def test_a_classifier_reads_what_the_tokenizer_or_the_template_gives(previewed, tmp_path):
    model, tokenizer = save_tiny(tmp_path / "model"), tiny_tokenizer("forgetful", wraps="<s> $A <|im_end|>")
    tokenizer.save_pretrained(model)
    rows = [{"text": "1x soup", "label": "a"}, chat("Hi", "Yes") | {"label": "b"}, {"text": " ", "label": "a"}]
    text, conversation = previewed([*rows, rows[0] | {"label": "B."}], "dataset=labelled objective=classify", model)[:2]
    assert text["input_ids"] == tokenizer("1x soup")["input_ids"]
    assert conversation["input_ids"] == tokenizer.apply_chat_template(rows[1]["messages"])["input_ids"]
    assert text["labels"] == [-100] * (len(text["input_ids"]) - 1) + [tokenizer.eos_token_id]
    for words in ("SCORE", "no text to score", "1 records give another label", "spelt in several ways: B., b"):
        assert words in previewed.said


def test_a_truncated_text_is_scored_at_its_last_kept_token(previewed):
    rows = [{"text": "Zq" * 30, "label": label} for label in "ab"]
    [sample, _] = previewed(rows, "dataset=labelled objective=classify dataset.max_length=9 dataset.overlong=truncate")
    assert sample["input_ids"] == tiny_tokenizer()("Zq" * 30)["input_ids"][:9] and sample["labels"].count(-100) == 8
