"""A resume on another day, or after the hub's data set has changed."""

import json
import shutil
from datetime import date
from types import SimpleNamespace

import pytest

from app.messages import UserError
from tests.helpers import ORDERS, TEMPLATES, load, metrics, pairs, read_lines, train
from tests.hub import NAME, go_offline, serving

PLAIN = "train.batch_size=2 train.show_answers=0 optimizer.schedule=constant optimizer.warmup_steps=0"


def lines(start, end):
    return "".join(json.dumps(row) + "\n" for row in read_lines(ORDERS)[start:end])


def losses(folder):
    return [line["loss"] for line in metrics(folder)[0]]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    with serving(monkeypatch) as server:
        yield server


@pytest.mark.parametrize("streaming", ["false", "true"])
@pytest.mark.long
def test_a_templates_date_stays_with_the_run(tmp_path, qwen, monkeypatch, capsys, streaming):
    def on(day, folder, *overrides):
        clock = SimpleNamespace(today=lambda: date(2031, 5, day), fromisoformat=date.fromisoformat)
        monkeypatch.setattr("app.data.chat.date.date", clock)
        few = "dataset.shuffle_buffer=8" if streaming == "true" else "dataset.max_records=8"
        data = f"dataset=chat dataset.path={ORDERS} dataset.streaming={streaming} {few}"
        dated = f"dataset.chat_template={TEMPLATES / 'dated.jinja'} dataset.cache_dir={tmp_path / 'cache'}"
        train(tmp_path / folder, f"model.name_or_path={qwen}", data, dated, PLAIN, *overrides)
        return losses(tmp_path / folder)

    unbroken = on(1, "unbroken", "train.max_steps=3")
    on(1, "out", "train.max_steps=1")
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    with pytest.raises(UserError, match='template_date \\(was "2031-05-01", is "2031-05-09"'):
        on(2, "out", "train.max_steps=3 dataset.template_date=2031-05-09")
    assert on(2, "out", "train.max_steps=3") == unbroken
    assert "template_date: '2031-05-01'" in (tmp_path / "out" / "config.yaml").read_text()
    assert on(2, "new", "train.max_steps=1") != unbroken[:1]
    capsys.readouterr()
    on(3, "later", "train.max_steps=1")  # prepared tokens keep their day
    assert f"template_date=2031-05-0{3 if streaming == 'true' else 2}" in capsys.readouterr().out


@pytest.mark.long
def test_a_stream_from_the_hub_resumes_at_its_commit(tmp_path, qwen, hub):
    settings = f"""model.name_or_path={qwen} dataset=chat dataset.path={NAME} dataset.streaming=true {PLAIN}
        dataset.shuffle_buffer=4 dataset.split='train[2:]' dataset.eval_split='train[:2]'"""
    first = hub.commit({"train.jsonl": lines(0, 12)})
    train(tmp_path / "unbroken", settings, "train.max_steps=4")
    train(out := tmp_path / "out", settings, "train.max_steps=1")
    second = hub.commit({"train.jsonl": lines(20, 40)})

    with pytest.raises(UserError, match=f"new or changed shard .*{second}"):
        train(out, settings, f"train.max_steps=2 dataset.revision='{second}'")
    train(out, settings, "train.max_steps=2")
    train(out, settings, f"train.max_steps=3 dataset.revision='{first}'")
    train(out, settings, "train.max_steps=4")
    assert losses(out) == losses(tmp_path / "unbroken")
    assert metrics(out)[1][-1] == metrics(tmp_path / "unbroken")[1][-1]


def test_a_prepared_hub_set_opens_offline(tmp_path, hub, monkeypatch, capsys):
    hub.commit({"train.jsonl": lines(0, 5)})
    online = load(NAME, cache_dir=str(tmp_path / "cache")).train
    go_offline(monkeypatch)
    offline = load(NAME, cache_dir=str(tmp_path / "cache")).train
    assert pairs(offline) == pairs(online) and offline.parts[0].store.folder == online.parts[0].store.folder
    assert "downloaded earlier" in capsys.readouterr().err
    with pytest.raises(UserError, match="could not be loaded as a hub data set"):
        load(NAME, cache_dir=str(tmp_path / "other"))
