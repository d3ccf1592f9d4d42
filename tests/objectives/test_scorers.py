"""A reward model or a classifier gives the run's own scores in plain transformers, from every kind of export."""

import json

import peft
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

from app import api
from app.messages import UserError
from tests.helpers import (
    chat,
    evaluate,
    metrics,
    read_lines,
    save_tiny,
    tiny_config,
    tiny_tokenizer,
    train,
    write_lines,
)

TOPICS = {"soup": "1x soup, hot", "tea": "2x tea to go", "bagel": "A bagel, please"}
LABELLED = [{"text": f"{text}{'!' * at}", "label": label} for at in range(4) for label, text in TOPICS.items()]
PAIRS = [
    {"prompt": chat(text)["messages"], "chosen": "Yes" + "!" * at, "rejected": "No " * (at + 1)}
    for at in range(4)
    for text in TOPICS.values()
]
SHORT = "train.max_steps=4 train.batch_size=6 optimizer.lr=3e-3"
long = pytest.mark.long


def data(tmp_path, objective, rows=None):
    kind, usual = {"reward": ("preference", PAIRS), "classify": ("labelled", LABELLED)}[objective]
    path = write_lines(tmp_path / "data.jsonl", rows or usual)
    return f"objective={objective} dataset={kind} dataset.path={path} dataset.eval_path={path}"


def texts(tokenizer, objective):
    if objective == "classify":
        return [row["text"] for row in LABELLED]
    sides = (
        [*pair["prompt"], {"role": "assistant", "content": pair[side]}] for pair in PAIRS for side in list(pair)[1:]
    )
    return [tokenizer.apply_chat_template(messages, tokenize=False) for messages in sides]


@torch.no_grad()
def plain_scores(model, tokenizer, objective):
    """The scores are the same alone and in a padded batch."""
    inputs = texts(tokenizer, objective)
    batched = model(**tokenizer(inputs, padding=True, return_tensors="pt")).logits
    alone = torch.cat([model(**tokenizer(text, return_tensors="pt")).logits for text in inputs])
    torch.testing.assert_close(batched, alone, atol=1e-4, rtol=0)
    return alone


def scores_of(folder, objective):
    model = AutoModelForSequenceClassification.from_pretrained(folder, output_loading_info=True)
    assert not any(model[1].values()), model[1]
    return plain_scores(model[0], AutoTokenizer.from_pretrained(folder), objective)


def reported(records, objective):
    if objective == "classify":
        return torch.tensor([record["scores"] for record in records])
    return torch.tensor([[record[f"reward_{side}"]] for record in records for side in ("chosen", "rejected")])


def assert_same(scores, records, objective):
    assert scores.std() > 0.01
    torch.testing.assert_close(scores, reported(records, objective), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("objective", "family", "base", "overrides"),
    [
        ("classify", "llama", {}, ""),
        # The template ends with EOS. It is the tokenizer's pad token, and in the second case also the config's.
        pytest.param("reward", "qwen3", {"chat": "trailing_eos"}, "", marks=long),
        ("reward", "qwen3", {"chat": "trailing_eos", "pad_token_id": 2}, "lora.rank=4"),
        pytest.param("classify", "qwen3_moe", {}, "lora.rank=4 parallel.dp=2 parallel.shard=true", marks=long),
        pytest.param("reward", "llama", {}, "parallel.dp=2 parallel.shard=true optimizer=muon", marks=long),
        pytest.param("classify", "gemma3", {}, "model.add_tokens=[soup,bagel]", marks=long),
        pytest.param("classify", "gpt2", {}, "model.random_init=true", marks=long),
    ],
)
@pytest.mark.quick_every(7)
def test_every_export_scores_as_the_run_did(tmp_path, objective, family, base, overrides):
    folder, run = save_tiny(tmp_path / "base", family, **base), tmp_path / "run"
    train(run, f"model.name_or_path={folder}", data(tmp_path, objective), SHORT, overrides)
    _, (before, after) = metrics(run)
    records, scores = read_lines(run / "records.jsonl"), scores_of(run / "model", objective)
    assert after["eval_loss"] < before["eval_loss"] and "eval_token_accuracy" not in after
    assert_same(scores, records, objective)
    assert not [name for name in load_file(run / "model" / "model.safetensors") if "lm_head" in name]
    assert "text-classification" in (run / "model" / "README.md").read_text()

    again = api.export([f"export.run={run}", f"output_dir={tmp_path / 'again'}"]).output_dir
    assert_same(scores_of(again, objective), records, objective)
    assert_same(scores, evaluate(tmp_path / "of-run", f"export.run={run}").records, objective)
    exports = [run / "model", *[run / "adapter"] * ("lora" in overrides)]
    for number, export in enumerate(exports):
        found = evaluate(tmp_path / f"of-{number}", f"model.name_or_path={export}", data(tmp_path, objective))
        assert_same(scores, found.records, objective)
    if "lora" in overrides:
        head = json.loads((run / "adapter" / "spanloom_head.json").read_text())
        options = {"num_labels": len(head["id2label"]), "pad_token_id": head["pad_token_id"]}
        model = AutoModelForSequenceClassification.from_pretrained(folder, **options)
        model = peft.PeftModel.from_pretrained(model, run / "adapter")
        assert_same(plain_scores(model, AutoTokenizer.from_pretrained(run / "adapter"), objective), records, objective)
    if objective == "classify":
        predicted = [
            own["label"] for own in pipeline("text-classification", str(run / "model"))(texts(None, objective))
        ]
        assert predicted == [record["predicted"] for record in records]
        right = [own == row["label"] for own, row in zip(predicted, LABELLED, strict=True)]
        assert after["eval_accuracy"] == pytest.approx(sum(right) / len(right)) and "eval_macro_f1" in after


def save_classifier(folder, **settings):
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_config(tiny_config("llama", **settings)).save_pretrained(folder)
    tiny_tokenizer("trailing_eos").save_pretrained(folder)
    return folder


NAMED = {"id2label": {0: "tea", 1: "soup", 2: "bagel"}}
NUMBERED = [row | {"label": list(NAMED["id2label"].values()).index(row["label"])} for row in LABELLED]


@pytest.mark.parametrize(
    ("objective", "settings", "rows", "labels", "overrides"),
    [
        ("classify", NAMED, NUMBERED, ["tea", "soup", "bagel"], ""),
        pytest.param("classify", NAMED, None, ["tea", "soup", "bagel"], "lora.rank=4", marks=long),
        pytest.param("classify", {"num_labels": 3}, None, ["bagel", "soup", "tea"], "", marks=long),
        pytest.param("reward", {"num_labels": 1}, None, ["LABEL_0"], "", marks=long),
        pytest.param("reward", {"num_labels": 1, "pad_token_id": 2}, None, ["LABEL_0"], "", marks=long),
    ],
)
def test_a_run_goes_on_from_a_classifiers_head(tmp_path, objective, settings, rows, labels, overrides):
    folder, run = save_classifier(tmp_path / "base", **settings), tmp_path / "run"
    train(run, f"model.name_or_path={folder}", data(tmp_path, objective, rows), SHORT, overrides)
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    scores = torch.cat([model(**tokenizer(text, return_tensors="pt")).logits for text in texts(tokenizer, objective)])
    if objective == "reward":
        expected = F.softplus(scores[1::2] - scores[::2]).mean()
    else:
        expected = F.cross_entropy(scores, torch.tensor([labels.index(row["label"]) for row in LABELLED]))
    assert metrics(run)[1][0]["eval_loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert list(AutoModelForSequenceClassification.from_pretrained(run / "model").config.id2label.values()) == labels
    assert_same(scores_of(run / "model", objective), read_lines(run / "records.jsonl"), objective)


@long
def test_a_classifier_of_other_classes_gets_a_new_head(tmp_path, capsys):
    folder, run = save_classifier(tmp_path / "base", id2label={0: "ham", 1: "spam"}), tmp_path / "run"
    train(run, f"model.name_or_path={folder}", data(tmp_path, "classify"), SHORT)
    assert "has a head for ham, spam, and this run needs one for bagel, soup, tea" in capsys.readouterr().out
    assert_same(scores_of(run / "model", "classify"), read_lines(run / "records.jsonl"), "classify")
    with pytest.raises(UserError, match="cannot score"):
        evaluate(tmp_path / "other", f"export.run={run} objective=sft dataset=sample")
    with pytest.raises(UserError, match="the label pie, and the classes are bagel, soup, tea"):
        path = write_lines(tmp_path / "new.jsonl", [{"text": "Pie", "label": "pie"}])
        evaluate(tmp_path / "other", f"export.run={run} dataset.path={path}")


def test_a_model_that_cannot_score_is_refused(tmp_path, qwen):
    with pytest.raises(UserError, match="has no score head"):
        evaluate(tmp_path / "out", f"model.name_or_path={qwen}", data(tmp_path, "reward"))
    with pytest.raises(UserError, match="no sequence-classification class for lfm2"):
        train(tmp_path / "out", f"model.name_or_path={save_tiny(tmp_path / 'lfm2', 'lfm2')}", data(tmp_path, "reward"))
    with pytest.raises(UserError, match="add objective=reward or objective=classify"):
        train(tmp_path / "out", f"model.name_or_path={save_classifier(tmp_path / 'base')}")
