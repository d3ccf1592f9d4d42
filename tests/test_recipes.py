"""Every shipped recipe trains a tiny model, and leaves a report and a model card."""

import base64
import html
import re
import runpy

import pytest
from huggingface_hub import ModelCard

from app.cli.catalogue import RECIPES
from app.config import DatasetKind
from app.data.sources.token_files import write_indexed
from tests.helpers import ORDERS, ROOT, VOCAB, chat, configure, load, metrics, read_lines, save_tiny, train, write_lines
from tests.vision import save_tiny_vision


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("recipes"), [row["messages"] for row in read_lines(ORDERS)[:8]]
    write_lines(folder / "chat.jsonl", [{"messages": row} for row in rows])
    write_lines(folder / "text.jsonl", [{"text": row[1]["content"]} for row in rows])
    write_lines(folder / "preference.jsonl", [{"prompt": r[:-1], "chosen": r[-1:], "rejected": "No"} for r in rows])
    write_lines(folder / "feedback.jsonl", [{"messages": row, "label": at % 2} for at, row in enumerate(rows)])
    write_lines(folder / "labelled.jsonl", [{"text": r[1]["content"], "label": at % 3} for at, r in enumerate(rows)])
    save_tiny(folder / "teacher", "llama")
    corpus = load(folder / "chat.jsonl").train
    write_indexed(folder / "indexed", ((corpus.sample(at).input_ids, True) for at in range(8)), VOCAB)
    save_tiny(folder / "model", "qwen3_moe")
    return folder


@pytest.mark.parametrize("recipe", sorted(path.stem for path in RECIPES.iterdir()))
@pytest.mark.shortcuts
@pytest.mark.quick_every(14)
def test_a_recipe_lowers_its_loss(tmp_path, files, recipe):
    """On one rank. The recipes with CP have tests of their own on two."""
    dataset = configure(f"+recipe={recipe}", "dataset.path=x").dataset
    model, path = files / "model", f"{files / dataset.kind}{'.jsonl' * (dataset.kind is not DatasetKind.indexed)}"
    if dataset.image_options:
        model = save_tiny_vision(tmp_path / "base", "idefics3" if recipe == "smolvlm" else "qwen3_5")
        path = runpy.run_path(str(ROOT / "examples/receipts.py"))["write_receipts"](tmp_path / "data", 1, questions=2)
    if recipe == "qwen3_5_images":  # the tiny model's patches are much smaller
        recipe += " dataset.image_options.size.shortest_edge=64 dataset.image_options.size.longest_edge=4096"
    if recipe == "qwen_distill":
        recipe += f" objective.teacher={files / 'teacher'}"
    settings = f"""+recipe={recipe} model.name_or_path={model} dataset.split=train dataset.eval_split=train
        dataset.path={path}
        parallel.cp=1 parallel.ep=1 train.max_steps=2 optimizer.lr=1e-3 train.show_answers=0"""
    train(tmp_path, settings)
    before, after = metrics(tmp_path)[1]
    assert after["eval_loss"] < before["eval_loss"] and (tmp_path / "model" / "model.safetensors").exists()


@pytest.mark.no_shortcuts
@pytest.mark.long
def test_the_report_and_the_card_have_the_runs_figures_and_keep_text_as_text(tmp_path, qwen):
    hostile = "<script>alert(1)</script>"
    data = write_lines(tmp_path / "a`b<i>.jsonl", [chat(hostile, "a" * at, system="Zq" * 20) for at in (1, 2)])
    train(
        tmp_path,
        f"model.name_or_path={qwen} dataset=chat dataset.path='{data}' train.epochs=3",
        "dataset.split=train dataset.eval_split=train",
    )
    (steps, evaluations), page = metrics(tmp_path), (tmp_path / "report.html").read_text()
    card = ModelCard.load(tmp_path / "model" / "README.md")
    for text in (page, card.text):
        assert f"{evaluations[0]['eval_loss']:.4f} at step 0; {evaluations[1]['eval_loss']:.4f} at step 3" in text
        assert f"{1 - steps[0]['computed_tokens'] / steps[0]['tokens']:.1%} of those tokens" in text
    assert "`` a`b<i>.jsonl ``" in card.text and str(tmp_path) not in card.content and card.data.tags == ["spanloom"]

    assert hostile in html.unescape(page) and "<script" not in page and "<i>" not in page
    assert all(text in page for text in ("<b>Before", "<b>After", "train.epochs=3")) and "://" not in page
    loss, *others = (base64.b64decode(image).decode() for image in re.findall('base64,(.*?)"', page))
    assert all(f">{text}<" in loss for text in ("Loss", "training", "held out"))
    for title in ("Token accuracy", "Gradient norm", "Learning rate", "Tokens a second", "Tokens saved"):
        assert f">{title}" in "".join(others)
