import json

import pytest

from app.report.spending import STARTS, Start, StartTimer, spent
from tests.helpers import ORDERS, train


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Time a start whose clock shows these hours in turn, and that is then killed."""

    def timed(step, gpus, price, *hours):
        timer = StartTimer(tmp_path, Start(step, gpus, price), began=0)
        with monkeypatch.context() as patch:
            for now in hours:
                patch.setattr("time.monotonic", lambda now=now: 3600 * now)
                timer.update(last=False)

    return timed


def test_the_starts_add_up_each_with_its_own_gpus_and_price(tmp_path, start):
    start(0, 8, None, 1, 2)
    assert spent(tmp_path) == {"Total time": "2 h", "GPU hours": "16"}
    start(50, 2, 3.0, 0.5)
    start(60, 4, 2.5, 1)
    cost = "53.00, at 2.5 and 3 a GPU hour"
    assert spent(tmp_path) == {"Total time": "3.5 h, over 3 starts", "GPU hours": "21", "Cost": cost}


def test_what_is_not_counted_is_said(tmp_path, start, capsys):
    (tmp_path / STARTS).write_text("mine")
    start(3, 0, 2.0, 0.5)
    assert spent(tmp_path)["Total time"] == "30 min; steps 1 to 3 were not timed"
    assert spent(tmp_path)["Cost"].startswith("none") and "GPU hours" not in spent(tmp_path)
    assert "cannot be read" in capsys.readouterr().err and (tmp_path / "starts-unread.json").read_text() == "mine"


@pytest.mark.long
@pytest.mark.shortcuts
def test_a_run_resumes_at_another_price_and_reports_both_starts(tmp_path, qwen, capsys, monkeypatch):
    monkeypatch.setattr("app.report.charts._chart", lambda *_: "")
    settings = f"model.name_or_path={qwen} dataset=chat dataset.path={ORDERS} train.batch_size=2 train.show_answers=0"
    train(tmp_path, settings, "train.max_steps=1")
    train(tmp_path, settings, "train.max_steps=2 train.price_per_gpu_hour=2")
    starts = json.loads((tmp_path / STARTS).read_text())["starts"]
    assert [(own["step"], own["price_per_gpu_hour"]) for own in starts] == [(0, None), (1, 2)]
    said = capsys.readouterr()
    assert all("over 2 starts" in text for text in (said.out, (tmp_path / "report.html").read_text()))
    assert "price" not in said.err
