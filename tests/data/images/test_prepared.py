"""Images in the token store, in streams, in held-out prompts and in the preview."""

import base64
import io
import os
import pickle
import re
import shutil

import datasets
import numpy as np
import pytest
from PIL import Image

from app import prepare, preview
from app.config import DatasetConfig, DatasetKind
from app.data.corpus import Corpus
from app.data.images.image import ImageRef, PlacedImage
from app.data.sample import Sample
from app.generation.prompts import read_exchanges
from app.messages import UserError
from app.report.findings import Example, Findings
from app.report.page import render
from app.report.thumbnails import thumbnails
from tests.helpers import chat, configure, evaluate, read_lines, write_lines
from tests.vision import picture


def about(name, answer="Yes."):
    return chat("<image>What?", answer) | {"images": [name]}


def contents(corpus):
    samples = map(corpus.sample, range(len(corpus.lengths)))
    return [(own.labels.tolist(), [(at.ref.digest, at.start, at.end) for at in own.images]) for own in samples]


def test_a_corpus_in_memory_keeps_its_images():
    def sample(*refs):
        return Sample(np.arange(4), np.arange(4) > 2, images=tuple(PlacedImage(ref, 1, 3) for ref in refs))

    refs = [ImageRef(digest, place, 8, 4, 2, 96, (1, 2, 4)) for digest, place in ("ax", "ay", "bx")]
    first, moved, other = (Corpus.of_samples([sample(), sample(ref)]) for ref in refs)
    assert first.has_images and not Corpus.of_samples([sample()]).has_images
    assert [first.sample(at).images for at in (0, 1)] == [(), sample(refs[0]).images]
    assert first.digest == moved.digest != other.digest


@pytest.mark.long
def test_the_store_follows_the_images_contents(prepared, tmp_path, capsys):
    rows = about("a.png"), about("late.png")
    with pytest.raises(UserError, match="data.jsonl:2: the image late.png: there is no file"):
        prepared(*rows)
    first = prepared(*rows, skip_bad_records=True).train
    os.utime(tmp_path / "a.png")
    assert prepared(*rows, skip_bad_records=True).train.digest == first.digest and len(first) == 1
    assert "has changed" not in capsys.readouterr().out

    shutil.copy(tmp_path / "wide.png", tmp_path / "late.png")
    whole = prepared(*rows, skip_bad_records=True).train
    assert len(whole) == 2 and "late.png has changed" in capsys.readouterr().out
    moved = shutil.copytree(tmp_path, tmp_path / "moved", ignore=shutil.ignore_patterns("cache"))
    elsewhere = prepared(*rows, skip_bad_records=True, image_dir=str(moved)).train
    assert elsewhere.digest == whole.digest and elsewhere.sample(0).images[0].ref.location == str(moved / "a.png")

    shutil.copy(tmp_path / "b.png", tmp_path / "a.png")
    changed = prepared(*rows, skip_bad_records=True).train
    assert np.array_equal(changed.sample(0).input_ids, whole.sample(0).input_ids) and changed.digest != whole.digest


@pytest.mark.long
def test_tables_workers_and_streams_give_the_same_samples(prepared, tmp_path):
    rows = [about("a.png"), chat("Hello", "No.") | {"images": []}, about("wide.png")] * 50
    expected = contents(prepared(*rows, workers=1).train)
    assert contents(prepared(*rows, workers=2, cache_dir=str(tmp_path / "forked")).train) == expected
    assert contents(pickle.loads(pickle.dumps(prepared(*rows, streaming=True))).inspected) == expected

    inline = [row | {"images": [{"bytes": (tmp_path / n).read_bytes()} for n in row["images"]]} for row in rows]
    table = datasets.Dataset.from_list(inline).cast_column("images", datasets.List(datasets.Image()))
    table.to_parquet(tmp_path / "data.parquet")
    table.save_to_disk(tmp_path / "saved")
    for path in (tmp_path / "data.parquet", tmp_path / "saved"):
        assert contents(prepared(path=path).train) == expected
        shutil.rmtree(tmp_path / "cache" / "images-v1")
    assert os.path.exists(prepared(path=tmp_path / "saved").train.sample(0).images[0].ref.location)


@pytest.mark.long
def test_a_stream_must_know_of_its_images_at_the_start(prepared, tmp_path, monkeypatch):
    monkeypatch.setattr("app.data.image_search.FIRST_RECORDS", 1)
    rows = chat("Hello", "No."), about("a.png")
    with pytest.raises(UserError, match="data.jsonl:2: .*began without the vision tower.*dataset.image_dir"):
        prepared(*rows, streaming=True, skip_bad_records=True)
    before = prepared(*rows, streaming=True, image_dir=str(tmp_path)).train.images_digest
    shutil.copy(tmp_path / "b.png", tmp_path / "a.png")
    assert prepared(*rows, streaming=True, image_dir=str(tmp_path)).train.images_digest not in (before, None)


@pytest.mark.long
def test_tool_results_pairs_and_stray_placeholders(prepared):
    call = {"tool_calls": [{"name": "look", "arguments": {}}]}
    row = chat("Look.", call, {"role": "tool", "content": "<image>"}, "Yes.") | {"images": ["a.png"]}
    corpus = prepared(row, chat("An <image> tag?", "Yes.")).train
    assert [image.ref.width for image in corpus.sample(corpus.samples_of(0)[-1]).images] == [24]
    assert corpus.issue_counts.counts["UNFILLED_PLACEHOLDER"] == 1
    with pytest.raises(UserError, match="data.jsonl:2: it has the placeholder <image>, and its `images` is empty"):
        prepared(row, about("a.png") | {"images": []})

    pair = {"prompt": "<image>What?", "chosen": "Yes.", "rejected": "Yes.", "images": ["a.png"]}
    corpus = prepared(pair, pair | {"rejected_images": ["b.png"]}, kind=DatasetKind.preference, as_chat=True).train
    assert [os.path.basename(corpus.images(at)[0].ref.location) for at in corpus.samples_of(0)] == ["a.png", "b.png"]
    assert corpus.issue_counts.counts["EQUAL_SIDES"] == 1


@pytest.mark.long
def test_each_exchange_has_the_images_of_its_prompt(prepared, tmp_path):
    inline = f"data:image/png;base64,{base64.b64encode((tmp_path / 'wide.png').read_bytes()).decode()}"
    data = prepared(chat("<image>What?", "Yes.", "<image>And?", "No.") | {"images": ["a.png", inline]}, family="llava")
    config = DatasetConfig(path=str(tmp_path / "data.jsonl"), split="train", cache_dir=str(tmp_path / "cache"))
    first, second = read_exchanges(data.train, config, prepared.tokenizer, None, data.processor)
    sample = data.train.sample(0)
    assert second.prompt == sample.input_ids[: len(second.prompt)].tolist() and second.placed == sample.images
    assert first.images == second.images[:1] and first.fields["images"] == ["a.png", None]


@pytest.mark.long
def test_the_preview_and_the_report_show_the_images(prepared, vision_model, tmp_path, capsys):
    picture(0, 600, 300).save(tmp_path / "<b>.png")
    rows = [about("<b>.png"), about("a.png"), about("b.png"), about("wide.png", "No."), about("a.png")]
    settings = [
        f"model.name_or_path={vision_model('qwen3_vl')}",
        f"dataset.path={write_lines(tmp_path / 'd.jsonl', rows)}",
    ]
    files = [f"preview.html={tmp_path}/page.html", f"preview.dump={tmp_path}/dump.jsonl"]
    data = preview.run(configure("dataset=chat", *settings, *files))
    ref = data.train.sample(0).images[0].ref
    Findings(worst=[Example("d.jsonl:1", {}, "q", "a", images=thumbnails([ref])).shortened()]).save(tmp_path)
    report = render("run.html", findings=Findings.read(tmp_path), images={}, shown=3)
    page = (tmp_path / "page.html").read_text()
    for view in (" ".join(capsys.readouterr().out.split()), page):
        assert "600x300 pixels, 21 tokens" in view and "[image 600x300]" in view and "image_pad" not in view
        assert "1 records repeat an earlier one" in view and "another answer" not in view
    for view in (page, report):
        thumbnail = base64.b64decode(re.search('image/jpeg;base64,(.*?)"', view)[1])
        assert Image.open(io.BytesIO(thumbnail)).size == (240, 120) and "600x300 pixels, 21 tokens" in view
    assert read_lines(tmp_path / "dump.jsonl")[0]["images"][0]["digest"] == ref.digest
    with pytest.raises(UserError, match="images, which the indexed format cannot hold"):
        prepare.run(configure("dataset=chat", *settings, f"prepare.indexed={tmp_path}/tokens"))


@pytest.mark.long
def test_an_evaluation_shows_the_images_of_its_worst_records_and_wrong_answers(prepared, vision_model, tmp_path):
    path = write_lines(tmp_path / "d.jsonl", [about("wide.png"), chat("Hello", "No.")])
    settings = [f"model.name_or_path={vision_model('qwen3_vl')}", "dataset=chat", f"dataset.path={path}"]
    evaluate(tmp_path / "out", *settings, "evaluation.metrics=[exact_match]")
    findings = Findings.read(tmp_path / "out")
    for examples in (findings.worst, findings.wrong):
        with_image, without = sorted(examples, key=lambda example: example.origin)
        assert [image["caption"] for image in with_image.images] == ["70x30 pixels, 24 tokens"] and not without.images
        assert "<|vision_start|>[image 70x30]<|vision_end|>What?" in with_image.prompt
    assert (tmp_path / "out" / "report.html").read_text().count("image/jpeg;base64") == 2
