import multiprocessing
from collections import Counter

import pytest

from app.config import DatasetConfig, TrainOn
from app.config.sources import DataSources
from app.data import prepare
from app.data.store import key
from app.messages import UserError
from benchmarks.orders import orders
from tests.helpers import ORDERS, chat, load, pairs, tiny_tokenizer, write_lines


def folder(path, *tokenizer, **settings):
    return load(path, *tokenizer, **settings).train.parts[0].store.folder


def test_the_key_follows_everything_that_changes_the_tokens(tmp_path):
    path = write_lines(tmp_path / "d.jsonl", [chat("q", "a")])
    folders = [
        folder(path),
        folder(path, tiny_tokenizer("forgetful")),
        folder(path, tiny_tokenizer(metaspace=True)),
        folder(path, train_on=TrainOn(prompts=True)),
        folder(path, max_length=99),
        folder(write_lines(path, [chat("q", "b")])),
    ]
    assert len(set(folders)) == len(folders)


def test_the_key_follows_the_code_in_subfolders(tmp_path, monkeypatch):
    monkeypatch.setattr(key, "_APP", tmp_path)
    module, path = tmp_path / "data" / "chat" / "masking.py", write_lines(tmp_path / "d.jsonl", [chat("q", "a")])
    module.parent.mkdir(parents=True)
    module.write_text("before")
    before = folder(path)
    module.write_text("after")
    assert folder(path) != before


def test_a_warm_start_tokenizes_nothing_and_still_reports_drops(tmp_path, monkeypatch, capsys):
    path = write_lines(tmp_path / "d.jsonl", [chat("q", "a"), chat("q")])
    cold, said = pairs(load(path).train), capsys.readouterr()
    monkeypatch.setattr(prepare, "build_chunks", None)
    assert pairs(load(path).train) == cold
    assert capsys.readouterr() == said and "record dropped" in said.err


def test_a_damaged_store_is_built_again(tmp_path, capsys):
    path = write_lines(tmp_path / "d.jsonl", [chat("q", "a")])
    before = pairs(load(path).train)
    (folder(path) / "tokens").write_bytes(b"\0" * 4)
    assert pairs(load(path).train) == before
    assert "damaged" in capsys.readouterr().err


def test_a_failed_build_publishes_nothing(tmp_path):
    path = write_lines(tmp_path / "d.jsonl", [chat("q", "a")] * 300 + [{"x": 1}])
    with pytest.raises(UserError, match=r"d.jsonl:301"):
        load(path, cache_dir=str(tmp_path / "cache"), workers=2)
    assert [entry for entry in (tmp_path / "cache").iterdir() if entry.is_dir()] == []


def test_concurrent_parallel_jobs_give_the_serial_result(tmp_path):
    expected = pairs(load(ORDERS, cache_dir=str(tmp_path / "serial"), workers=1, shuffle_seed=1).train)

    def job():
        assert pairs(load(ORDERS, cache_dir=str(tmp_path / "shared"), workers=2, shuffle_seed=1).train) == expected

    jobs = [multiprocessing.get_context("fork").Process(target=job) for _ in range(3)]
    for process in jobs:
        process.start()
    for process in jobs:
        process.join()
    assert [process.exitcode for process in jobs] == [0, 0, 0]
    assert len([entry for entry in (tmp_path / "shared").iterdir() if entry.is_dir()]) == 1


def blend(tmp_path, small, large):
    write_lines(tmp_path / "s.jsonl", [chat(f"s{at}", "a") for at in range(5)])
    write_lines(tmp_path / "l.jsonl", [{"q": f"l{at}", "completion": "a"} for at in range(15)])
    plain = {"kind": "prompt_completion", "columns": {"prompt": "q"}}
    sources = {
        "s": {"path": str(tmp_path / "s.jsonl")} | small,
        "l": {"path": str(tmp_path / "l.jsonl")} | plain | large,
    }
    return prepare.prepare_data(DataSources.of(DatasetConfig(blend=sources)), tiny_tokenizer())


def test_a_blend_keeps_its_weights_and_in_time_uses_every_record_equally(tmp_path):
    corpus = blend(tmp_path, {"weight": 3}, {"weight": 1}).train
    epochs = [corpus.epoch_records(epoch).tolist() for epoch in (1, 2, 3)]
    assert [sum(record < 5 for record in epoch) for epoch in epochs] == [15, 15, 15]
    assert Counter(record for epoch in epochs for record in epoch) == {
        record: 9 if record < 5 else 1 for record in range(20)
    }
    assert blend(tmp_path, {"weight": 3}, {"weight": 1}).train.epoch_records(2).tolist() == epochs[1]
    assert blend(tmp_path, {}, {}).train.epoch_records(1).tolist() == list(range(20))


@pytest.mark.parametrize(
    ("small", "message"),
    [
        ({"weight": 1}, "a weight, or none"),
        ({"weight": -1}, "positive"),
        ({"wieght": 1}, "dataset.blend.s.wieght"),
        ({"max_length": 9}, "cannot be set for one source"),
    ],
)
def test_a_bad_blend_is_refused(tmp_path, small, message):
    with pytest.raises(UserError, match=message):
        blend(tmp_path, small, {})


def test_the_bundled_sample_is_what_its_generator_writes():
    assert ORDERS.read_text() == orders()
