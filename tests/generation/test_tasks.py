"""The metrics `classification`, `json` and `number`, and a user's dict of scores, from one answer to a whole run."""

import html
import json
from unittest import mock

import pytest

from app.config import DatasetConfig, EvaluationConfig
from app.config.monitor import Monitor
from app.config.validation.evaluation import validate_evaluation
from app.data.chat.replies import ReplyReader
from app.generation.labels import LabelSet
from app.generation.local import LocalGenerator
from app.generation.metrics import Attempt, build_metrics, build_reward
from app.launch.job import prepare_job
from app.messages import UserError
from app.report.findings import Findings
from tests.helpers import chat, evaluate, metrics, read_lines, resolved, save_tiny, tiny_tokenizer, train, write_lines

OWN = """
def quality(record, expected, generated):
    same = generated.split("\\n")[-1] == (expected or "").split("\\n")[-1]
    return {"same": same, "errors": not same}

def rewarded(record, expected, generated):
    return {"bare": expected is None, "reward": len(generated)}

def number(record, expected, generated):
    return len(generated)

def picky(record, expected, generated):
    return {"same": 1} if generated == expected else {}

def taken(record, expected, generated):
    return {"loss": 1}

def wordy(record, expected, generated):
    return {"grade": "good"}

def slashed(record, expected, generated):
    return {"a/b": 1}
"""
ORDER = '{"item": "tea", "cups": 2, "to": {"city": "Oslo", "paid": true}}'


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    path = tmp_path_factory.mktemp("own") / "own.py"
    path.write_text(OWN)
    return path


@pytest.fixture(scope="module")
def reader():
    tokenizer = tiny_tokenizer("forgetful")
    return ReplyReader(tokenizer, DatasetConfig(), [tokenizer.eos_token_id])


def scores(reader, metric, expected, generated, pattern=None, labels=None, stopped=True):
    [function] = build_metrics(EvaluationConfig([metric], pattern), reader, labels and LabelSet(labels))
    return function(Attempt("here", {}, "", expected, generated, stopped))


def answering(*evaluations):
    """Have the model give these answers, a list for each evaluation. The last list serves all later ones."""
    tokenizer = tiny_tokenizer("forgetful")
    replies = [[[*tokenizer.encode(text), tokenizer.eos_token_id] for text in texts] for texts in evaluations]

    def generate(_, prompts, *__, **___):
        return (replies.pop(0) if replies[1:] else replies[0]) if prompts else []

    return mock.patch.object(LocalGenerator, "generate", generate)


def held_out(path, *answers):
    return write_lines(path, [chat(f"Case {at}", answer) for at, answer in enumerate(answers)])


@pytest.mark.parametrize(("metric", "text"), [("number", "12"), ("json", "[12]"), ("classification", "12")])
def test_an_answer_is_read_after_its_reasoning_and_is_wrong_unless_it_ends(reader, metric, text):
    def is_right(generated, stopped=True):
        return build_reward(metric, None, reader)(Attempt("here", {}, "", text, generated, stopped))

    assert is_right(f"<think>Is it 7?</think>{text}")
    assert not is_right(f"<think>{text}</think>") and not is_right(f"<think>{text}") and not is_right(text, False)


def test_json_is_compared_by_value_inside_any_fence(reader):
    reordered = '{"to": {"paid": true, "city": "Oslo"},\n "cups": 2.0, "item": "tea"}'
    forms = ["{0}", "```json\n{0}\n```", "Here:\n```\n{0}\n```\nDone.", "```{0}```", "```json\n{0}\n```\n```\n{0}\n```"]
    for form in [*forms, "```python\nprint(1)\n```\n```JSON\n{0}\n```"]:
        assert set(scores(reader, "json", ORDER, form.format(reordered)).values()) == {1}, form
    assert scores(reader, "json", '{"a": "```"}', '```json\n{"a": "```"}\n```')["json"]
    assert scores(reader, "json", "null", "```json\nnull\n```")["json"]


def test_json_that_differs_is_wrong_in_those_fields_alone(reader):
    found = scores(reader, "json", ORDER, '{"item": "tea", "cups": "2", "to": {"city": "Oslo", "paid": 1}, "tip": 0}')
    fields = {"item": 1, "cups": 0, "to.city": 1, "to.paid": 0}
    whole = {"json": 0, "json_valid": 1, "json_fields": 2 / 5}
    assert found == whole | {f"json_field.{name}": right for name, right in fields.items()}
    pairs = [("[1, 2]", "[2, 1]"), ('{"a": null}', "{}"), ("[0]", "[false]"), ("0.1", "0.10000000000000000001")]
    for expected, generated in [*pairs, ("null", "none"), ('{"a": {"b": 1}}', '{"a.b": 1}')]:
        found = scores(reader, "json", expected, generated)
        assert found["json"] == found["json_fields"] == 0, generated


def test_what_a_strict_parser_refuses_is_not_valid(reader):
    fenced = '```json\n{"a": 1}\n```'
    broken = ['{"a": 2, "a": 1}', '{"a": NaN}', "{'a': 1}", '{"a": 1,}', '{"a": 1} {"a": 2}', 'It is {"a": 1}', ""]
    broken += [fenced[:-3], fenced + fenced.replace("1", "2"), "[" * 10**5, "[" * 900 + "]" * 900, "1e" + "9" * 99]
    for generated in broken:
        assert set(scores(reader, "json", '{"a": 1}', generated).values()) == {0}, generated[:40]
    assert scores(reader, "json", "[1]", f"[{'9' * 10**5}]") == {"json": 0, "json_valid": 1, "json_fields": 0}


def test_an_answer_must_be_a_label_and_not_only_hold_one(reader):
    def result(expected, generated, pattern=None):
        labels = ["spam", "not spam", "C", "c", "C++", "*"]
        return tuple(scores(reader, "classification", expected, generated, pattern, labels).values())

    assert {result("spam", text) for text in ("spam", " Spam.\n", "**SPAM**", '"spam".')} == {(1, 0)}
    assert result("spam", "not spam") == result("C", "c") == result("C", "C++") == (0, 0)
    assert {result("spam", text) for text in ("spam or not spam", "spam?", "spammy", "", "C.")} == {(0, 1)}
    assert result("Odd. Class: spam", "Class: c\nNo. Class: spam", "Class: (.*)") == (1, 0)
    assert result("Class: spam", "spam", "Class: (.*)") == (0, 1)


def test_a_reward_is_a_metrics_main_score(reader, own, capsys):
    bare = Attempt("here", {}, "", None, "four")
    assert build_reward(f"{own}:rewarded", None, reader)(bare) == build_reward(f"{own}:number", None, reader)(bare) == 4
    assert build_reward(f"{own}:quality", None, reader)(bare) == 0 and "reward is same" in capsys.readouterr().out
    for spec, message in [
        ("number", "no expected answer"),
        (f"{own}:picky", "no score"),
        ("no.py:f", "generation.rew"),
    ]:
        with pytest.raises(UserError, match=message):
            build_reward(spec, None, reader)(bare)


def test_a_users_function_may_have_a_built_in_metrics_name_but_not_beside_it():
    validate_evaluation(EvaluationConfig(["own.py:number", "own.py:json", "own.py:classification", "own.py:accuracy"]))
    for specs in (["number", "own.py:number"], ["own.py:accuracy", "classification"], ["a.py:f", "b.py:f"]):
        with pytest.raises(UserError, match="is taken"):
            validate_evaluation(EvaluationConfig(specs))


@pytest.fixture
def job(tmp_path, qwen, own):
    def prepared(specs, *settings, answers=("tea", "loss")):
        path = held_out(tmp_path / "d.jsonl", *answers)
        data = f"model.name_or_path={qwen} dataset=chat dataset.path={path} dataset.eval_path={path}"
        return prepare_job(resolved(*data.split(), f"evaluation.metrics=[{specs.format(own)}]", *settings))

    return prepared


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "maximized"), [("same", True), ("errors", False), ("recall.loss", True), ("outside_labels", False)]
)
def test_each_score_is_monitored_in_its_own_direction(job, name, maximized):
    monitor = job("classification,{}:quality", f"evaluation.monitor={name}").monitor
    assert monitor == Monitor(f"eval_{name}", maximized) and monitor.generated


@pytest.mark.long
@pytest.mark.parametrize(
    ("specs", "monitor", "message"),
    [
        ("number", "loss", "no final number in the expected answer of .*d.jsonl:1"),
        ("json", "loss", "no valid JSON in the expected answer of .*d.jsonl:1"),
        ("{}:taken", "loss", "named loss, and that name is taken"),
        ("{0}:quality,{0}:picky", "loss", "named same, and that name is taken"),
        ("{}:wordy", "loss", "returned 'good' as grade"),
        ("{}:slashed", "loss", "named 'a/b'"),
        ("{}:quality", "quality", "does not measure. It has .*same, errors"),
        ("classification", "recall.soup", "does not measure. It has .*recall.tea"),
    ],
)
def test_a_mistake_is_refused_before_the_weights_load(job, specs, monitor, message):
    with pytest.raises(UserError, match=message):
        job(specs, f"evaluation.monitor={monitor}")


@pytest.mark.long
def test_an_undesirable_answer_is_never_the_expected_one(tmp_path, qwen):
    path = write_lines(
        tmp_path / "d.jsonl", [chat("Sum?", "3") | {"label": False}, chat("Sum?", "4") | {"label": True}]
    )
    data = f"model.name_or_path={qwen} objective=kto dataset=feedback dataset.path={path} dataset.eval_path={path}"
    [prompts] = prepare_job(resolved(*data.split(), "evaluation.metrics=[number]")).prompts.values()
    assert [exchange.fields["label"] for exchange in prompts.exchanges] == [True]


@pytest.mark.long
def test_a_records_digest_is_that_of_its_content_alone(tmp_path, qwen):
    def digests(model, rows, *settings):
        path = write_lines(tmp_path / f"{len(rows)}.jsonl", rows)
        data = f"model.name_or_path={model} dataset=chat dataset.path={path} dataset.eval_path={path}"
        return prepare_job(resolved(*data.split(), *settings)).digests[""]

    other = save_tiny(tmp_path / "other")
    tiny_tokenizer("appending", metaspace=True).save_pretrained(other)
    first = digests(qwen, [chat("Tea?", "Yes"), chat("Tea?", "No")])
    rows = [chat("Soup?", "No"), chat("Tea?", "No") | {"id": 7}, chat("Tea?", "Yes")]
    new, *second = digests(other, rows, "dataset.system=Hi")
    assert second == first[::-1] and len({new, *first}) == 3


def test_named_sets_are_scored_apart_and_together(tmp_path, qwen, capsys):
    first = held_out(tmp_path / "a.jsonl", "cat", "cat", "dog", "<i>eel", "fox")
    second = held_out(tmp_path / "b.jsonl", "dog", "cat")
    sets = f"+dataset.eval_sets.a.path={first} +dataset.eval_sets.b.path={second} dataset.eval_split=null"
    settings = f"""model.name_or_path={qwen} {sets} dataset.shuffle_seed=null evaluation.metrics=[classification]
        evaluation.records=4"""
    with answering(["Cat.", "fox", "cat", "<b>yak", "dog", "cat"]):
        result = evaluate(tmp_path / "out", settings)
    # F1 is 2/3 for cat and for dog. It is 0 for eel, and for fox, which is a label of a record beyond the first four.
    expected = {"accuracy": 3 / 6, "macro_f1": 1 / 3, "outside_labels": 1 / 6, "precision.dog": 1, "recall.dog": 1 / 2}
    expected |= {"accuracy/a": 1 / 4, "macro_f1/a": 1 / 8, "macro_f1/b": 1, "recall.dog/a": 0}
    assert {name: result.metrics[f"eval_{name}"] for name in expected} == pytest.approx(expected)
    assert [line.get("predicted", "-") for line in result.records] == ["cat", "fox", "cat", None, "-", "dog", "cat"]
    assert "Case 4" in result.records[4]["prompt"] and "fox" in result.records[4]["target_text"]
    page = (tmp_path / "out" / "report.html").read_text()
    assert "Macro-F1<strong>33.3%" in page and page.count('class="matrix"') == 3 and "Each held-out set" in page
    assert "<b>yak" not in page and "<i>" not in page and "1 × <b>yak" in html.unescape(page)
    assert "1 × dog taken for cat" in capsys.readouterr().out


@pytest.mark.long
def test_a_run_keeps_and_stops_by_one_score_of_a_dict(tmp_path, qwen, own):
    path = held_out(tmp_path / "d.jsonl", '{"a": 1, "b": 2}', '{"a": 3, "b": 4}')
    settings = f"""model.name_or_path={qwen} dataset=chat dataset.path={path} dataset.eval_path={path} train.epochs=9
        train.eval_every=1 train.show_answers=0 evaluation.metrics=[json,{own}:quality,{own}:number]
        evaluation.monitor=errors evaluation.patience=2 checkpoint.keep_best=true"""
    best = ['{"a": 1, "b": 2}', '{"a": 3, "b": 4}']
    with answering(["", ""], best, [best[0], '{"a": 3, "b": 5}']):
        train(tmp_path / "run", settings)
    lines = metrics(tmp_path / "run")[1]
    assert [(line["eval_errors"], line["eval_json_field.b"]) for line in lines] == [(1, 0), (0, 1), *[(0.5, 0.5)] * 2]
    card = (tmp_path / "run" / "model" / "README.md").read_text()
    assert "**errors:** 1.0000 at step 0; 0.5000 at step 3; best 0.0000 at step 1" in card
    assert "**JSON valid:** 0.0% at step 0; 100.0%" in card and "**number:** 0.0000 at step 0; 16.0000" in card
    findings = Findings.read(tmp_path / "run")
    assert [example.origin for example in findings.wrong] == [f"{path}:2"] and findings.lower_is_better == ["errors"]
    assert [line["json"] for line in read_lines(tmp_path / "run" / "records.jsonl")] == [1, 0]
    assert '<td>b</td><td class="number">50.0%' in (tmp_path / "run" / "report.html").read_text()


@pytest.mark.long
def test_a_run_names_a_monitored_score_that_no_answer_got(tmp_path, qwen, own):
    path = held_out(tmp_path / "d.jsonl", "tea")
    settings = f"""model.name_or_path={qwen} dataset=chat dataset.path={path} dataset.eval_path={path}
        train.show_answers=0 evaluation.metrics=[{own}:picky] evaluation.monitor=same evaluation.mode=max"""
    with answering(["soup"]), pytest.raises(UserError, match="gave that score to no generated answer"):
        train(tmp_path / "run", settings)


@pytest.mark.long
def test_a_run_leaves_the_users_own_records_jsonl_alone(tmp_path, qwen, capsys):
    path = held_out(tmp_path / "records.jsonl", "tea")
    data = f"dataset=chat dataset.path={path} dataset.eval_path={path}"
    train(tmp_path, f"model.name_or_path={qwen} train.show_answers=0", data)
    assert json.loads(path.read_text()) == chat("Case 0", "tea") and "is not Spanloom's" in capsys.readouterr().err
