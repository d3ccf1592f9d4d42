"""A run on images is resumed, scored and exported as it was trained."""

import json

import peft
import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from app import api
from app.messages import UserError
from tests.helpers import ORDERS, evaluate, exported, metrics, train, write_lines
from tests.vision import VISION_FAMILIES, picture, reference_gradients, save_tiny_vision, stock_example

pytestmark = [pytest.mark.long, pytest.mark.shortcuts]
SIZES = [(24, 40), (64, 48), (24, 40)]
SHORT = "train.batch_size=2 optimizer.lr=1e-2 optimizer.schedule=constant"


def conversation(at):
    content = [*[{"type": "image"}] * len(pictures(at)), {"type": "text", "text": "Read the gauge." + " Now." * at}]
    return [{"role": "user", "content": content}, {"role": "assistant", "content": f"It reads {at}."}]


def pictures(at):
    """The records have one image, one of another size, two images and none."""
    return [picture(own, *SIZES[own]) for own in ([0], [1], [2, 1], [])[at]]


@pytest.fixture
def data(tmp_path):
    records = []
    for at in range(4):
        names = [f"{at}-{number}.png" for number in range(len(pictures(at)))]
        for name, image in zip(names, pictures(at), strict=True):
            image.save(tmp_path / name)
        records.append({"messages": conversation(at), "images": names})
    path = write_lines(tmp_path / "gauges.jsonl", records)
    return f"dataset=chat dataset.path={path} dataset.split=train dataset.eval_split=train"


def stock_loss(model, folder):
    processor = AutoProcessor.from_pretrained(folder)
    return reference_gradients(model, [stock_example(processor, conversation(at), pictures(at)) for at in range(4)])[0]


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_the_export_gives_the_runs_loss_and_answers_in_plain_transformers(tmp_path, data, family):
    base, run = save_tiny_vision(tmp_path / "base", family), tmp_path / "run"
    scoring = "evaluation.metrics=[exact_match] evaluation.max_new_tokens=4"
    train(
        run, f"model.name_or_path={base} model.train_vision=all optimizer.lr=1e-3 train.show_answers=0", data, scoring
    )
    assert stock_loss(run / "model", run / "model") == pytest.approx(metrics(run)[1][-1]["eval_loss"], rel=1e-5)
    before, after = exported(base), exported(run / "model")
    assert any(not torch.equal(before[name], after[name]) for name in before if "patch_" in name)

    result = evaluate(tmp_path / "scored", f"export.run={run}")
    assert result.eval_loss == pytest.approx(metrics(run)[1][-1]["eval_loss"])
    model, processor = (
        AutoModelForImageTextToText.from_pretrained(run / "model"),
        AutoProcessor.from_pretrained(run / "model"),
    )
    for at, record in enumerate(result.records):
        example = stock_example(processor, conversation(at), pictures(at))
        labels, whole = example.pop("labels")[0], example["input_ids"].shape
        length = int((labels != -100).int().argmax())
        prompt = {name: value[:, :length] if value.shape == whole else value for name, value in example.items()}
        answer = model.generate(**prompt, max_new_tokens=4, do_sample=False)[0, length:]
        assert record["generated"].strip() == processor.decode(answer[: len(answer) - record["stopped"]]).strip()


@pytest.mark.parametrize(("family", "train_vision"), [("qwen3_vl", "all"), ("gemma3", "projector"), ("llava", "none")])
def test_an_adapter_loads_in_peft_and_merges_and_can_be_continued(tmp_path, data, family, train_vision):
    base, run = save_tiny_vision(tmp_path / "base", family), tmp_path / "run"
    train(run, f"model.name_or_path={base} lora.rank=2 model.train_vision={train_vision}", data, SHORT)
    loss = pytest.approx(metrics(run)[1][-1]["eval_loss"], rel=1e-5)
    model = AutoModelForImageTextToText.from_pretrained(base)
    assert stock_loss(peft.PeftModel.from_pretrained(model, run / "adapter", is_trainable=True), base) == loss
    assert stock_loss(run / "model", run / "model") == loss
    api.export([f"export.run={run}", f"output_dir={tmp_path / 'again'}"])
    torch.testing.assert_close(exported(tmp_path / "again"), exported(run / "model"), rtol=0, atol=0)
    train(tmp_path / "more", f"model.name_or_path={run / 'adapter'} model.train_vision=all", data, SHORT)
    first, last = (line["eval_loss"] for line in metrics(tmp_path / "more")[1])
    assert first == loss and stock_loss(tmp_path / "more/model", base) == pytest.approx(last, rel=1e-5)


def test_a_resume_in_another_layout_is_exact_and_a_changed_image_is_other_data(tmp_path, data):
    base = save_tiny_vision(tmp_path / "base", "qwen3_5")
    options = "+dataset.image_options.max_pixels=512 +dataset.image_options.min_pixels=64"
    settings = f"model.name_or_path={base} model.train_vision=all optimizer.eps=1e-4 {options} {data} {SHORT}"
    train(tmp_path / "unbroken", settings, "train.max_steps=3")
    train(run := tmp_path / "run", settings, "train.max_steps=2")
    train(run, settings, "train.max_steps=3 parallel.cp=2 parallel.shard=true")
    loss = metrics(tmp_path / "unbroken")[1][-1]["eval_loss"]
    assert metrics(run)[1][-1]["eval_loss"] == pytest.approx(loss, rel=1e-4)
    assert stock_loss(run / "model", run / "model") == pytest.approx(loss, rel=1e-4)
    assert stock_loss(run / "model", base) != pytest.approx(loss, rel=1e-4)
    assert "image_pad" not in json.loads((run / "answers.json").read_text())[0]["prompt"]
    picture(9, *SIZES[0]).save(tmp_path / "0-0.png")
    with pytest.raises(UserError, match="belongs to another run"):
        train(run, settings, "train.max_steps=4")


def test_a_run_on_text_needs_no_tower_and_can_be_scored_on_images(tmp_path, data):
    base, run = save_tiny_vision(tmp_path / "base", "gemma4"), tmp_path / "run"
    text = f"model.name_or_path={base} dataset.path={ORDERS} dataset.max_records=2 train.show_answers=0"
    with pytest.raises(UserError, match="no record has an image"):
        train(run, text, "model.train_vision=projector")
    train(run, text)
    assert "vision" not in (next(run.glob("checkpoints/*")) / ".metadata").read_text(errors="ignore")
    scored = evaluate(tmp_path / "scored", f"export.run={run}", data)
    assert scored.eval_loss == pytest.approx(stock_loss(run / "model", base), rel=1e-5)


def test_the_dry_run_counts_the_tower(tmp_path, data, capsys):
    base = save_tiny_vision(tmp_path / "base", "internvl")
    api.train([f"model.name_or_path={base}", *data.split(), "train.dry_run=true", "parallel.cp=2"])
    said, count = capsys.readouterr().out, AutoModelForImageTextToText.from_pretrained(base).num_parameters()
    assert f"Parameters: {count:,}" in said and "  images\n" in said
