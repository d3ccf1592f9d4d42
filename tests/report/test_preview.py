import re
import shlex
import shutil
from pathlib import Path

import pytest

from app import prepare, preview
from app.messages import UserError
from app.report.audit import Answers
from tests.helpers import TEMPLATES, chat, configure, load, marked, pairs, read_lines, run, tiny_tokenizer, write_lines

HOSTILE = "\x1b[2J[bold]<script>alert(1)</script>"


@pytest.mark.long
def test_preview_and_prepare_need_no_weights(tmp_path, qwen):
    shutil.copytree(qwen, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    rows = [
        chat("q0", "a0"),
        chat("none"),
        chat(HOSTILE, "a", "q", "b"),
        chat("q3", "a3"),
        chat("q3", "a3"),
        chat("q0", "a0"),
    ]
    write_lines(tmp_path / "d.jsonl", rows)
    settings = ["model.name_or_path=model", "dataset=chat", "dataset.path=d.jsonl", "dataset.cache_dir=cache"]
    settings += ["dataset.split='train[1:]'", "dataset.eval_split='train[:1]'"]

    run("prepare", *settings, "prepare.indexed=tokens", cwd=tmp_path)
    assert {path.name for path in tmp_path.glob("*.idx")} == {"tokens.idx", "tokens-eval.idx"}
    stores = {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/*/tokens")}
    shown = run("preview", *settings, "preview.dump=dump.jsonl", "preview.html=page.html", cwd=tmp_path).stdout
    assert len(stores) == 2 and stores == {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/*/tokens")}
    assert not (tmp_path / "outputs").exists()

    dump = read_lines(tmp_path / "dump.jsonl")
    assert [line["record"] for line in dump] == [2, 2, 3, 4, 5]
    text = marked(tiny_tokenizer(), dump[2]["input_ids"], dump[2]["labels"])
    assert text.endswith("q3<|im_end|>\n<|im_start|>assistant\n«<think>\n\n</think>\n\na3<|im_end|>»")

    page = (tmp_path / "page.html").read_text()
    assert page.index("Audit") < page.index("Sample lengths") < page.index('class="TRAIN"')
    linked = {origin: anchor for anchor, origin in re.findall(r'href="#(.*?)">(.*?)<', page)}
    for origin, text in (("d.jsonl:2", "none"), ("d.jsonl:5", "q3"), ("d.jsonl:1", "q0")):  # the first was dropped
        assert text in page.partition(f'id="{linked[origin]}"')[2].partition("</pre>")[0]
    for view in (shown, re.sub("</?a.*?>", "", page)):
        assert "\x1b" not in view and "\\x1b[2J[bold]" in view
        for expected in (
            "masked",
            "TRAIN",
            "STOP",
            "no tokens to train on",
            "d.jsonl:5 = d.jsonl:4",
            "d.jsonl:1 = d.jsonl:6",
        ):
            assert expected in view
    assert "<script" not in page and "&lt;script&gt;" in page and "http" not in page.replace("http-equiv", "")

    assert "would overwrite" in run("preview", *settings, "preview.dump=d.jsonl", cwd=tmp_path, fails=True).stderr
    assert read_lines(tmp_path / "d.jsonl") == rows


@pytest.mark.parametrize(
    ("settings", "row", "shown", "dumped"),
    [
        ("dataset=preference", {"prompt": "Q", "chosen": "a", "rejected": "b"}, "d.jsonl:1: rejected", 2),
        ("dataset=chat objective=prefix_lm", chat("Q", "a"), "bidirectional", 1),
        ("+recipe=qwen_semi_causal", {"text": "z" * 50}, "bidirectional", 1),
        ("+recipe=qwen_stream", {"text": "z" * 3000}, "The data is streamed", 2),
        ("+recipe=qwen_indexed", {"input_ids": [40, 41], "labels": [-100, 41]}, "TRAIN", 1),
    ],
)
@pytest.mark.quick_every(3)
@pytest.mark.shortcuts
def test_each_source_and_objective_has_a_preview(tmp_path, monkeypatch, capsys, qwen, settings, row, shown, dumped):
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "d.jsonl", [row])
    preview.main(configure(*settings.split(), f"model.name_or_path={qwen}", "dataset.path=d.jsonl", "preview.dump=out"))
    lines = read_lines(tmp_path / "out")
    assert (
        shown in capsys.readouterr().out
        and len(lines) == dumped
        and ("spans" in lines[0]) == (shown == "bidirectional")
    )


def test_the_audit_finds_prompts_with_conflicting_answers(tmp_path):
    trained = [chat("p", "a"), chat("q", "a", "r", "b"), chat("p", "a"), chat("q", "a", "r", "c"), chat("s", "a")]
    held_out = [chat("p", "a"), chat("p", "z"), chat("q", "a", "r", "b"), chat("t", "a")]
    data = load(write_lines(tmp_path / "t.jsonl", trained), eval_path=str(write_lines(tmp_path / "h.jsonl", held_out)))

    def lines(found):
        return [tuple(Path(origin).name for origin in pair) for pair in found.examples]

    answers = Answers(data.train)
    assert lines(answers.conflicts()) == [("t.jsonl:4", "t.jsonl:2")]
    assert lines(answers.contradicted(data.held_out[""])) == [("h.jsonl:2", "t.jsonl:1"), ("h.jsonl:3", "t.jsonl:4")]


def test_a_weighted_blend_is_written_so_that_its_mix_can_be_trained(tmp_path, qwen, capsys):
    blend = []
    for name, weight in (("a", 3), ("b", 1)):
        path = write_lines(tmp_path / f"{name}.jsonl", [chat(f"{name}{number}", "x") for number in range(4)])
        blend += [f"+dataset.blend.{name}.path={path}", f"+dataset.blend.{name}.weight={weight}"]
    model = [f"model.name_or_path={qwen}", f"dataset.chat_template={TEMPLATES / 'appending.jinja'}"]
    original = prepare.run(configure(*model, "dataset=chat", *blend, f"prepare.indexed={tmp_path / 'p'}")).train
    advised = shlex.split(re.search("own files: (.*)", capsys.readouterr().err)[1])
    again = prepare.run(configure(*model, *advised)).train
    assert again.shares() == original.shares() == [6, 2] and pairs(again) == pairs(original)


def test_one_record_is_shown_by_its_place_in_the_source(tmp_path, qwen, capsys):
    path = write_lines(tmp_path / "d.jsonl", [chat("none"), chat("q1", "a1"), chat("q2", "a2"), chat("q3", "a3")])
    settings = [f"model.name_or_path={qwen}", "dataset=chat", f"dataset.path={path}", "dataset.shuffle_seed=1"]
    preview.main(configure(*settings, "preview.record=2"))
    said = capsys.readouterr().out
    assert "q2" in said and not any(text in said for text in ("q1", "q3", "Audit"))
    with pytest.raises(UserError, match="was dropped"):
        preview.main(configure(*settings, "preview.record=0"))
