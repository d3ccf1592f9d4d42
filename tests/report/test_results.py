"""The report and the model card are made from the files in a run's folder."""

import pytest

from app.checkpoint.outputs import Outputs
from app.config.monitor import Monitor
from app.model.description import ModelDescription
from app.report import run as report
from app.report.card import write_card
from app.report.findings import Findings
from app.report.results import headline
from app.report.sweep import Entry, JobResult, Sweep
from tests.helpers import configure, write_lines

LINES = [
    {"step": step, "eval_loss": loss, "eval_errors": errors}
    for step, loss, errors in [(0, 3.0, 0.9), (10, 2.0, 0.25), (20, 1.5, 0.25), (30, 1.0, 0.5)]
]
OWN_METRIC = "evaluation.metrics=[own.py:errors] evaluation.monitor=errors evaluation.mode=min"


@pytest.fixture
def pages(tmp_path, monkeypatch):
    """Return the report and the card of a run with these settings. Drawing the charts would only take time."""
    monkeypatch.setattr(report, "line_charts", lambda charts: {})

    def write(*overrides, prompt_form=None):
        config = configure(f"output_dir={tmp_path}", *" ".join(overrides).split())
        Outputs(tmp_path).save_config(config)
        write_lines(tmp_path / "metrics.jsonl", LINES)
        Findings(prompt_form=prompt_form).save(tmp_path)
        report.write_report(tmp_path)
        write_card(tmp_path, config, tmp_path, step=30, adapter=None, base=ModelDescription(config.model))
        return (tmp_path / "report.html").read_text(), (tmp_path / "README.md").read_text()

    return write


def test_the_best_value_and_its_step_are_shown_where_it_is_kept(pages):
    assert all(
        "best 0.2500 at step 20" in page for page in pages(OWN_METRIC, "checkpoint.keep_best=true train.eval_every=10")
    )
    assert not any("best 0." in page for page in pages(OWN_METRIC))


def test_the_headline_is_not_raised_by_turns_without_a_call():
    line = {"step": 1, "eval_tool_call": 0.588, "eval_tool_call_with_call": 0.0, "eval_tool_call_without_call": 1.0}
    first = headline(configure("evaluation.metrics=[tool_call]"), [line])[0]
    assert (first.title, first.last) == ("Tool calls right", "0.0%")


def test_the_card_says_how_to_prompt_the_model(pages):
    form = "Prompts are trained as plain text."
    page, card = pages("+dataset.template_kwargs.enable_thinking=false", prompt_form=form)
    assert form in page and form in card
    assert '`"chat_template_kwargs": {"enable_thinking": false}`' in card and "**{'enable_thinking': False})" in card
    assert "How to prompt it" not in pages()[1]


def test_the_password_of_the_logger_is_in_neither(pages):
    page, card = pages("logger=mlflow logger.uri=http://me:hunter2@127.0.0.1:9/x")
    assert "hunter2" not in page + card and page.count("@127.0.0.1:9/x") == 2


def test_an_option_that_names_a_secret_is_in_neither(pages):
    page, card = pages("+dataset.template_kwargs.tone=dry objective._target_=own.py:Judged +objective.api_key=hunter2")
    assert "hunter2" not in page + card and "objective.api_key=***" in page and "tone: dry" in page


def test_a_sweeps_table_and_page_hide_an_override_that_names_a_secret(tmp_path, capsys):
    with Sweep() as sweep:
        for number in range(2):
            overrides = ["+objective.api_key=hunter2", f"+objective.judge={{token: hunter{number}}}", f"seed={number}"]
            sweep.add(tmp_path, Entry(number, overrides, tmp_path, JobResult(Monitor())))
    page, table = (tmp_path / "sweep.html").read_text(), capsys.readouterr().out
    assert "hunter" not in page + table and "+objective.api_key=***" in page and "+objective.judge=*** seed=1" in table


def test_an_objectives_own_metrics_are_charted_and_tabulated_whatever_their_names():
    step = {"step": 1, "loss": 2.0, "odds": 3.0, "lr": 0.1, "tokens": 5, "computed_tokens": 5, "seconds": 1.0}
    lines = [step, {"step": 1, "eval_loss": 2.5, "eval_odds": 4.0}]
    assert report._charts(configure(), lines)["Odds"] == {"training": ([1], [3.0]), "held out": ([1], [4.0])}
    assert headline(configure(), lines)[0][:2] == ("odds", "4.0000")
