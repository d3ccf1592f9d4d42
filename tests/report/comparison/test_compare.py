"""`app.compare` on folders that are written here, on those of a release, and on real runs."""

import base64
import hashlib
import json
import re
import runpy
import sys
from html.parser import HTMLParser

import pytest

from app import compare
from app.checkpoint.outputs import Outputs
from app.cli.composition import compose_config
from app.config import CompareConfig, Config, EvaluationConfig, Mode
from app.config.conversion import typed
from app.messages import UserError
from app.report.findings import Findings
from tests.helpers import (
    ORDERS,
    ROOT,
    chat,
    evaluate,
    in_this_process,
    metrics,
    read_lines,
    run,
    save_tiny,
    train,
    write_lines,
)

RELEASE = ROOT / "tests" / "releases" / "fe31763"
SCORED = {"evaluation": {"metrics": ["exact_match"]}}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.scripts, self.text = [], [], ""
        self.feed(path.read_text())
        self.data = json.loads(self.scripts[0]) if self.scripts else None

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        if self.cdata_elem == "script":
            self.scripts.append(data)
        else:
            self.text += data

    def groups(self, metric=0):
        """The prompts of each group of records."""
        [pair], texts = self.data["pairs"], self.data["texts"]
        groups = pair["metrics"][metric]["groups"]
        return {own["title"]: [texts[pair["rows"][at][1]] for at, *_ in own["records"]] for own in groups}


@pytest.fixture(autouse=True)
def no_charts(monkeypatch):
    monkeypatch.setattr("app.report.charts._chart", lambda *_: "")


def record(prompt, right=1, loss=1.0, tokens=3, **more):
    own = {"origin": "test.jsonl:1", "content_digest": prompt, "prompt": prompt, "expected": "yes"}
    own |= {"loss": loss, "loss_weight": tokens, "supervised_tokens": tokens}
    return own | {"generated": "yes" if right else "no", "exact_match": right} | more


@pytest.fixture
def scored(tmp_path):
    """Write the folder of an evaluation. Each logged value is 0.5, so a value from the records stands out."""

    def write(name, records, settings=(), logged=("loss", "exact_match"), **findings):
        outputs = Outputs(tmp_path / name)
        outputs.folder.mkdir()
        outputs.save_config(
            typed(Config, {"output_dir": name, "model": {"name_or_path": "m"}} | SCORED | dict(settings))
        )
        write_lines(outputs.metrics, [{"step": 0} | {f"eval_{key}": 0.5 for key in logged}])
        write_lines(outputs.records, records)
        Findings(**findings).save(outputs.folder)
        return outputs.folder

    return write


@pytest.fixture
def compared(tmp_path):
    def of(*folders, **evaluation):
        config = Config(output_dir=str(tmp_path / "out"), compare=CompareConfig(list(map(str, folders))))
        config.evaluation = EvaluationConfig(**evaluation)
        path, differences = compare.run(config)
        return Page(path), {own.metric.removeprefix("eval_"): own for own in differences}

    return of


def test_records_are_matched_by_content_and_only_shared_ones_count(scored, compared, capsys):
    first = [record("fixed", 0, 2, 1), record("broke", 1, 1, 3), *[record("same")] * 3, record("a", 0, 9)]
    second = [record("b"), *[record("same")] * 2, record("broke", 0, 3, 3), record("fixed", 1, 1, 1)]
    page, found = compared(scored("a", first), scored("b", second))
    assert (found["loss"].baseline, found["loss"].value, found["loss"].records) == (11 / 10, 16 / 10, 4)
    assert page.groups() == {"Fixed": ["fixed"], "Broke": ["broke"], "Unchanged": ["same", "same"]}
    assert page.groups(1) == {"Improved": ["fixed"], "Worsened": ["broke"], "Unchanged": ["same", "same"]}
    said = capsys.readouterr().out
    assert re.search(r"Exact match +75.0% +75.0% +\+0.0% .* 4 +within noise", said) and "1 fixed, 1 broke" in said
    assert all("The values are over the 4 that they share" in text for text in (said, page.text))


@pytest.mark.parametrize(
    ("fixed", "broke", "verdict"),
    [(12, 1, "better"), (1, 12, "worse"), (9, 6, "within noise"), (5, 0, "too few changes"), (0, 0, "same")],
)
@pytest.mark.quick_every(2)
def test_a_gain_is_told_from_noise(scored, compared, fixed, broke, verdict):
    first = [record(str(at), int(at >= fixed)) for at in range(40)]
    second = [record(str(at), int(at < 40 - broke)) for at in range(40)]
    found = compared(scored("a", first), scored("b", second))[1]["exact_match"]
    assert (found.verdict, found.difference) == (verdict, pytest.approx((fixed - broke) / 40))


def test_a_score_has_its_own_direction_and_a_named_set_its_own_records(scored, compared):
    names = ["errors", "overlap", "reward_margin"]
    options = {"logged": ["loss", "loss/hard", *names], "lower_is_better": names[:1], "generated_scores": names[:2]}

    def records(value):
        own = dict.fromkeys(names, value)
        return [record(str(at), loss=value * at, set="hard" if at > 5 else "easy", **own) for at in range(8)]

    folders = scored("a", records(1), **options), scored("b", records(2), **options)
    first = next(iter(compared(*folders, monitor="reward_margin", mode=Mode.min)[1].values()))
    assert (first.metric, first.verdict) == ("eval_reward_margin", "worse")
    with pytest.raises(UserError, match="which no run measured"):
        compared(*folders, monitor="margin")
    found = compared(*folders)[1]
    assert [found[name].verdict for name in (*names, "loss")] == ["worse", "better", "higher", "worse"]
    assert (found["loss/hard"].difference, found["loss/hard"].records) == (6.5, 2)


DPO = {"objective": {"name": "dpo"}}


@pytest.mark.parametrize(
    ("first", "second", "changes", "reason"),
    [
        ({}, {"settings": DPO}, {}, "the objectives differ (sft and dpo)"),
        ({"settings": DPO}, {"settings": {"objective": {"name": "dpo", "beta": 0.5}}}, {}, "settings of the objective"),
        ({"settings": DPO}, {"settings": DPO | {"model": {"name_or_path": "n"}}}, {}, "its own base model"),
        ({"vocabulary": "1"}, {"vocabulary": "2"}, {}, "the tokenizers differ"),
        ({}, {}, {"tokens": 4}, "the supervised tokens of 1 record(s) differ"),
        ({}, {}, {"loss_weight": 6}, "other weights"),
    ],
)
@pytest.mark.quick_every(3)
def test_losses_that_do_not_mean_the_same_have_no_difference(scored, compared, first, second, changes, reason):
    page, found = compared(scored("a", [record("q")], **first), scored("b", [record("q", 0, **changes)], **second))
    assert (found["loss"].verdict, found["loss"].difference) == ("not comparable", None) and reason in page.text
    assert found["exact_match"].difference == -1 and len(page.data["pairs"][0]["metrics"]) == 1


def test_a_metric_that_only_some_records_have_is_taken_over_those(scored, compared):
    unanswered = {key: value for key, value in record("r", loss=0.5).items() if key not in ("generated", "exact_match")}
    first = scored("a", [record("q", 0, 0.5), record("r", 1, 0.5)], logged=("loss", "exact_match", "stop_rate"))
    page, found = compared(first, scored("b", [record("q", 1, 0.5), unanswered]))
    assert (found["exact_match"].difference, found["exact_match"].records, found["loss"].records) == (1, 1, 2)
    assert found["stop_rate"].verdict == "in one run only" and "not as logged: Exact match." in page.text


def test_runs_with_no_record_in_common_are_not_compared(scored, compared):
    page, found = compared(scored("a", [record("q")]), scored("b", [record("r")]))
    assert {own.verdict for own in found.values()} == {"not comparable"} and "share no held-out record" in page.text


def test_text_stays_text_and_secrets_stay_out(scored, compared, tmp_path, capsys):
    text = "</script><script>alert(1)</script><!--<img src=x onerror=alert(1)>\x1b[2J\ud800"
    url = "https://me:hunter2@example.org/d.jsonl"
    options = {"api_key": "hunter2", "hosts": [{"password": "hunter2"}], "note": "<img src=x>"}
    settings = {"dataset": {"path": url, "transform": "t.py:f", "options": options}, "logger": {"uri": url}}
    first = scored("<b>a\x1b[2J", [record(text, origin=url)])
    page, _ = compared(first, scored("b", [record(text, 0, generated=text)], settings))
    assert page.tags.count("script") == 2 and not {"img", "b"} & set(page.tags)
    assert page.groups()["Broke"] == [text[:-5] + r"\x1b[2J\ud800"] and "<img src=x>" in page.text
    html = (tmp_path / "out" / "compare.html").read_text()
    assert "hunter2" not in html and "dataset.options.api_key" in page.text and "optimizer.lr" not in page.text
    assert f"script-src 'sha256-{base64.b64encode(hashlib.sha256(page.scripts[1].encode()).digest()).decode()}'" in html
    assert "\x1b" not in capsys.readouterr().out


def test_a_releases_folders_open_and_say_what_they_lack(scored, compared):
    page, found = compared(RELEASE / "keep_best", RELEASE / "sweep" / "0")
    logged = [metrics(RELEASE / name)[1][-1]["eval_loss"] for name in ("keep_best", "sweep/0")]
    assert (found["loss"].difference, found["loss"].verdict) == (logged[1] - logged[0], "no interval")
    assert page.text.count("as in a folder of an earlier release") == 2 and "app.evaluate export.run=" in page.text
    assert compared(RELEASE / "keep_best", RELEASE / "simpo")[1]["loss"].verdict == "not comparable"
    released = {"record": 0, "origin": "test.jsonl:1", "loss": 1.0}
    page, _ = compared(scored("old", [released]), scored("new", [record("q")]))
    assert "old has no records to match by content" in page.text and page.data is None


def test_a_mistake_is_named_and_no_file_of_the_users_is_lost(scored, compared, tmp_path):
    first, second = scored("a", [record("q")]), scored("b", [record("q")])
    (first / "model").mkdir()
    mistakes = {
        first: "2 times",
        tmp_path / "c": "no such folder",
        tmp_path: "inside it",
        first / "model": "own folder",
    }
    for folder, words in mistakes.items():
        with pytest.raises(UserError, match=words):
            compared(first, folder)
    assert compared(first, second)[0].text == compared(first, second)[0].text
    (tmp_path / "out" / "compare.html").write_text("mine")
    with pytest.raises(UserError, match="would be overwritten"):
        compared(first, second)
    assert (tmp_path / "out" / "compare.html").read_text() == "mine"
    (second / "records.jsonl").write_text("{")
    with pytest.raises(UserError, match="cannot be read"):
        compared(first, second)
    for override, words in {"train.seed=1": "does not apply", "compare.runs=[a]": "two or more"}.items():
        with pytest.raises(UserError, match=words):
            compose_config([override], "out", compare.complete)


@pytest.mark.long
@pytest.mark.shortcuts
def test_real_records_give_the_logged_values_and_a_sweep_links_to_its_comparison(tmp_path, compared, monkeypatch):
    base = save_tiny(tmp_path / "base", chat="appending")
    monkeypatch.chdir(tmp_path)
    asked = [row["messages"][-2]["content"] for row in read_lines(ORDERS)[:8]]
    rows = [chat(text, ["tea", "two soups"][at % 2]) | {"sample_weight": 1 + at % 3} for at, text in enumerate(asked)]
    write_lines(tmp_path / "test.jsonl", rows)
    write_lines(tmp_path / "other.jsonl", [chat("New", "tea"), *reversed(rows[2:])])
    settings = f"""model.name_or_path={base} dataset=chat dataset.path=test.jsonl dataset.eval_path=test.jsonl
        evaluation.metrics=[classification] train.max_steps=12 train.batch_size=8 train.show_answers=0 output_dir=runs
        checkpoint.every=null optimizer.lr=0,2e-2 hydra.sweep.dir=sweep --multirun"""
    monkeypatch.setattr(sys, "argv", ["train", *settings.split()])
    with in_this_process():
        monkeypatch.delitem(sys.modules, "app.train")  # runpy warns of a module that is imported already
        runpy.run_module("app.train", run_name="__main__")
    assert all(text in (tmp_path / "sweep/sweep.html").read_text() for text in ('href="compare.html"', "<th>Macro-F1"))
    assert "job 0 against job 1" in Page(tmp_path / "sweep/compare.html").text

    page, found = compared("runs/0", "runs/1")
    first, second = (metrics(tmp_path / "runs" / job)[1][-1] for job in "01")
    assert {"loss", "token_accuracy", "accuracy", "macro_f1", "outside_labels", "stop_rate"} <= found.keys()
    for own in found.values():
        assert (own.baseline, own.value, own.records) == pytest.approx((first[own.metric], second[own.metric], 8))
    assert found["loss"].verdict == "better" and len(page.groups()["Fixed"]) == 8 * second["eval_accuracy"] > 0

    evaluate("again", "model.name_or_path=runs/1/model dataset=chat dataset.eval_path=other.jsonl")
    said = run("compare", "compare.runs=[runs/1,again]", cwd=tmp_path).stdout
    assert re.search(r"Evaluation loss .* 6 +same", said) and len(list(tmp_path.glob("outputs/*/*/compare.html"))) == 1


@pytest.mark.long
@pytest.mark.shortcuts
@pytest.mark.parametrize(("objective", "dataset"), [("kto", "feedback"), ("classify", "labelled")])
def test_an_objectives_own_metrics_have_intervals_around_the_logged_values(
    tmp_path, qwen, compared, objective, dataset
):
    def row(at):
        return {
            "feedback": chat(f"Order {at}", "No" if at % 2 else "1x tea") | {"label": not at % 2},
            "labelled": {"text": f"Order {at} {'tea' if at % 2 else 'soup'}", "label": "drink" if at % 2 else "food"},
        }[dataset]

    path = write_lines(tmp_path / "data.jsonl", map(row, range(8)))
    settings = f"""model.name_or_path={qwen} objective={objective} dataset={dataset} dataset.path={path}
        dataset.eval_path={path} train.max_steps=3 train.batch_size=8 train.show_answers=0 checkpoint.every=null"""
    for name, lr in (("a", 0), ("b", 1e-2)):
        train(tmp_path / name, settings, f"optimizer.lr={lr}")
    page, found = compared(tmp_path / "a", tmp_path / "b")
    logged = metrics(tmp_path / "b")[1][-1]
    assert {own.metric: own.value for own in found.values()} == pytest.approx(
        {own.metric: logged[own.metric] for own in found.values()}, abs=1e-5
    )
    assert (
        found["loss"].verdict == "better"
        and found["accuracy" if objective == "classify" else "reward_accuracy"].records == 8
    )
    assert {"drink", "1x tea<|im_end|>"} & {text.rpartition("\n")[2] for text in page.data["texts"]}
