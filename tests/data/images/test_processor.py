"""Samples and tensors are compared with those of each family's stock processor."""

import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoConfig, AutoProcessor

from app.config import Overlong, Rendering, TrainOn
from app.data.images.image import text_with_marks
from app.data.images.processor import ImageProcessor, write_image_options
from app.messages import UserError
from tests.helpers import TEMPLATES, chat
from tests.vision import VISION_FAMILIES, stock_example

pytestmark = pytest.mark.long
IMAGE = {"type": "image"}


def text(words):
    return {"type": "text", "text": words}


def asked(*parts):
    return {"content": list(parts)}


def same_tensors(ours, stock):
    return ours.keys() == stock.keys() and all(torch.equal(ours[key], stock[key]) for key in stock)


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_tokens_and_tensors_are_the_stock_processors(prepared, vision_model, tmp_path, family):
    stock = AutoProcessor.from_pretrained(vision_model(family))
    token_id = AutoConfig.from_pretrained(vision_model(family)).image_token_id
    rows = [
        chat("Hello", "Yes."),
        chat(asked(IMAGE, text("What is it?")), "A red square.", system="Be brief.") | {"images": ["a.png"]},
        chat(asked(text("Which one?\n"), IMAGE, IMAGE, text(" Say.")), "The first.")
        | {"images": ["wide.png", "b.png"]},
        chat(asked(IMAGE), "Yes.", asked(text("And?"), IMAGE), "No.") | {"images": ["b.png", "wide.png"]},
    ]
    data = pickle.loads(pickle.dumps(prepared(*rows, family=family, train_on=TrainOn(history=False))))
    corpus, processor = data.train, data.processor
    assert corpus.has_images and len(corpus.lengths) == len(rows) and processor.token_id == token_id
    again = prepared(*rows, family=family, train_on=TrainOn(history=False))
    assert again.train.parts[0].store.folder == corpus.parts[0].store.folder
    pictures = [[Image.open(tmp_path / name) for name in row.get("images", ())] for row in rows]
    for index, row in enumerate(rows):
        sample, expected = corpus.sample(index), stock_example(stock, row["messages"], pictures[index])
        assert sample.input_ids.tolist() == expected["input_ids"][0, : len(sample)].tolist()
        assert sample.labels.tolist() == expected["labels"][0, : len(sample)].tolist()
        assert (expected["labels"][0, len(sample) :] == -100).all()
        assert [image.ref.location for image in sample.images] == [str(tmp_path / n) for n in row.get("images", ())]
        assert sum(image.ref.tokens for image in sample.images) == (sample.input_ids == token_id).sum()
        for placed, image in zip(sample.images, pictures[index], strict=True):
            inside = sample.input_ids[placed.start : placed.end] == token_id
            assert inside[0] and inside[-1] and inside.sum() == placed.ref.tokens
            alone = dict(stock(text=[stock.image_token], images=[[image]], return_tensors="pt"))
            alone = {key: value for key, value in alone.items() if value.shape != alone["input_ids"].shape}
            assert same_tensors(processor.pixels(placed.ref), alone)
            assert placed.ref.values == alone["pixel_values"].numel()
            assert list(placed.ref.grid) == alone.get("image_grid_thw", torch.empty(1, 0))[0].tolist()

    texts = [stock.apply_chat_template(row["messages"][:-1], add_generation_prompt=True) for row in rows[1:3]]
    batch = dict(stock(text=texts, images=pictures[1:3], padding=True, padding_side="left", return_tensors="pt"))
    refs = [[image.ref for image in corpus.sample(index).images] for index in (1, 2)]
    del batch["attention_mask"]
    assert same_tensors(processor.generation_inputs(batch.pop("input_ids"), refs), batch)

    with ThreadPoolExecutor(4) as pool:
        assert all(same_tensors(own, processor.pixels(refs[0][0])) for own in pool.map(processor.pixels, refs[0] * 8))

    sample, output = processor.example(refs[1][0], "Look ", "It is a red square")
    assert output["input_ids"][0].tolist() == sample.input_ids.tolist() and "attention_mask" not in output
    assert torch.equal(output["pixel_values"], processor.pixels(refs[1][0])["pixel_values"])
    assert prepared.tokenizer.decode(sample.input_ids[sample.supervised].tolist()) == "It is a red square"


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "idefics3", "mistral3", "llava"])
@pytest.mark.parametrize("rendering", Rendering)
def test_no_token_of_an_image_is_trained_with_the_prompts(prepared, family, rendering):
    row = chat("See<image>Why?", "Yes.", "<image>And?", "No.") | {"images": ["wide.png", "a.png"]}
    sample = prepared(row, family=family, train_on=TrainOn(prompts=True), rendering=rendering).train.sample(0)
    trained = prepared.tokenizer.decode(sample.input_ids[sample.supervised].tolist())
    assert len(sample.images) == 2 and all(word in trained for word in ("See", "Why?", "And?", "No."))
    assert not any(word in trained.lower() for word in ("image", "img", "vision", "row_", "\n\n"))


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_text_never_becomes_a_placeholder(prepared, family):
    spelt = "<|image_pad|> <start_of_image> <image_soft_token>"
    rows = chat(f"<image>{spelt}", spelt) | {"images": ["a.png"]}, chat(spelt, "No.")
    data = prepared(*rows, family=family, parse_special_tokens=True)
    with_image, without = data.train.sample(0), data.train.sample(1)
    assert (with_image.input_ids == data.processor.token_id).sum() == with_image.images[0].ref.tokens
    assert data.processor.token_id not in without.input_ids and spelt in prepared.tokenizer.decode(without.input_ids)


@pytest.mark.parametrize("family", ["qwen3_vl", "mistral3"])
@pytest.mark.parametrize("rule", [Overlong.truncate, Overlong.truncate_left])
def test_truncation_keeps_each_image_whole_or_not_at_all(prepared, family, rule):
    row = chat("<image>What?", "Yes.", "<image>And?", "It is a red square.") | {"images": ["a.png", "wide.png"]}
    whole = prepared(row, family=family).train.sample(0)
    cut_in_first, cut_in_second = (image.start + 2 for image in whole.images)
    limit = cut_in_second if rule is Overlong.truncate else len(whole) - cut_in_first
    data = prepared(row, family=family, overlong=rule, max_length=limit)
    sample = data.train.sample(0)
    [image] = sample.images
    kept = whole.images[0 if rule is Overlong.truncate else 1]
    assert len(sample) <= limit and image.ref == kept.ref
    assert np.array_equal(sample.input_ids[image.start : image.end], whole.input_ids[kept.start : kept.end])
    shown = text_with_marks(prepared.tokenizer, sample.input_ids, sample.images)
    markers = [shown.count(marker) for marker in ("[image ", "<|vision_", "[IMG", "<|image_pad|>")]
    assert markers == ([1, 2, 0, 0] if family == "qwen3_vl" else [1, 0, 1, 0])
    assert ("LOST_IMAGE" in data.train.issue_counts.counts) == (rule is Overlong.truncate_left)


@pytest.mark.parametrize(
    ("family", "options", "tokens"),
    [
        ("qwen3_vl", {"max_pixels": 512}, 4),
        ("qwen3_vl", {"size": {"longest_edge": 512}}, 4),
        ("idefics3", {"do_image_splitting": False}, 4),
        ("gemma4", {"max_soft_tokens": 140}, 126),
    ],
)
def test_options_change_the_tokens_and_the_exported_processor(
    prepared, vision_model, tmp_path, family, options, tokens
):
    row = chat("<image>What?", "Yes.") | {"images": ["wide.png"]}
    plain, data = prepared(row, family=family), prepared(row, family=family, image_options=options)
    [image] = data.train.sample(0).images
    assert plain.train.sample(0).images[0].ref.tokens != image.ref.tokens == tokens
    write_image_options(shutil.copytree(vision_model(family), tmp_path / "export"), options)
    stock = AutoProcessor.from_pretrained(tmp_path / "export")
    output = stock(text=[stock.image_token], images=[[Image.open(tmp_path / "wide.png")]], return_tensors="pt")
    assert torch.equal(output["pixel_values"], data.processor.pixels(image.ref)["pixel_values"])


def test_options_count_in_the_digest_and_wrong_ones_are_refused(prepared, capsys):
    row = chat("<image>What?", "Yes.") | {"images": ["wide.png"]}
    plain, changed = (prepared(row, image_options=options).train for options in ({}, {"do_normalize": False}))
    assert np.array_equal(plain.sample(0).input_ids, changed.sample(0).input_ids) and plain.digest != changed.digest
    with pytest.raises(UserError, match="image_options.max_pixel is no option .* Did you mean max_pixels"):
        prepared(row, image_options={"max_pixel": 5})
    with pytest.raises(UserError, match="fails with dataset.image_options"):
        prepared(row, image_options={"max_pixels": "many"})
    one_tile = prepared(row, family="internvl", image_options={"crop_to_patches": False})
    assert one_tile.train.sample(0).images[0].ref.tokens == 4
    assert "pass crop_to_patches=False to its processor" in capsys.readouterr().err


def test_the_processor_is_loaded_only_for_images(prepared, qwen, tmp_path, monkeypatch, capsys):
    rows = chat("What is an image?", "<image>"), chat("<image>", "Yes.") | {"images": ["a.png"]}
    assert prepared(*rows, split="train[:1]", eval_split="train[1:]").processor is not None
    with pytest.raises(UserError, match="data.jsonl:2: the record has an image, and the model reads none"):
        prepared(*rows, model=qwen)
    with pytest.raises(UserError, match="image_dir is set, but the model reads no images"):
        prepared(rows[0], model=qwen, image_dir=".")
    with pytest.raises(UserError, match=r"data.jsonl:2: the chat template (writes .* 0 time|refuses)"):
        prepared(*rows, chat_template=str(TEMPLATES / "appending.jinja"))

    monkeypatch.setattr("app.extras.importlib.util.find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"needs torchvision.*pip install 'spanloom\[vision\]'"):
        prepared(*rows)
    monkeypatch.setattr(ImageProcessor, "_load", None)
    data = prepared(*rows, split="train[:1]", image_options={"max_pixels": 512})
    assert data.processor is None and not data.train.has_images
    assert "image_options has no effect" in capsys.readouterr().err


def test_tokenized_data_cannot_bring_a_placeholder(prepared, vision_model, tmp_path):
    ids = [5, AutoConfig.from_pretrained(vision_model("qwen3_vl")).image_token_id, 6]
    (tmp_path / "ids.jsonl").write_text(json.dumps({"input_ids": ids, "labels": ids}))
    np.array(ids, dtype=np.uint16).tofile(tmp_path / "ids.bin")
    for name, more, error in (
        ("jsonl", {}, "hold the model's image token"),
        ("bin", {"token_type": "uint16"}, "stands"),
    ):
        other = {"path": str(tmp_path / f"ids.{name}"), "kind": "indexed"} | more
        with pytest.raises(UserError, match=f"ids.{name}:1: .*{error}"):
            prepared(chat("<image>", "Yes.") | {"images": ["a.png"]}, eval_sets={"ids": other})
