import csv
import gzip
import itertools
import json
from dataclasses import asdict

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from app.batching.sampler import Position, all_steps
from app.config import DatasetConfig, DatasetKind, Overlong
from app.config.batches import BatchSettings
from app.config.sources import DataSources
from app.data.prepare import prepare_data
from app.data.row_tokenizer import RowTokenizer
from app.data.sources import files
from app.messages import UserError
from tests.helpers import ORDERS, load, pairs, tiny_tokenizer, write_lines

TEXT = {"kind": DatasetKind.text, "overlong": Overlong.split, "max_length": 24}
STREAM = {"streaming": True, "shuffle_buffer": 10}


def rows(shard):
    return [{"text": f"é{shard}-{number}\n" + "zq\n" * (number % 5 * 3)} for number in range(9)]


@pytest.fixture
def shards(tmp_path, monkeypatch):
    """One of each format."""
    monkeypatch.setattr(files, "_BLOCK_CHARACTERS", 40)
    (folder := tmp_path / "shards").mkdir()
    (folder / "a.jsonl").write_text("\ufeff" + "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows(0)))
    (folder / "b.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows(1))).encode()))
    pq.write_table(pa.Table.from_pylist(rows(2)), folder / "c.parquet", row_group_size=4)
    (folder / "d.json").write_text(json.dumps(rows(3)))
    (folder / "e.txt").write_text("".join(row["text"] for row in rows(4)))
    with (folder / "f.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["text"], *([row["text"]] for row in rows(5))])
    return folder


def take(data, settings, count, start=None):
    """Each step's samples, and the position after it as a checkpoint gives that back."""
    steps = itertools.islice(all_steps(data.train, settings, start), count)
    return [(pairs(s.corpus, s.samples), Position(**json.loads(json.dumps(asdict(s.after))))) for s in steps]


def epoch(steps, number):
    return [sample for samples, after in steps if after.epoch == number for sample in samples]


def test_each_epoch_has_every_record_once_in_a_new_order(shards):
    whole, data = pairs(load(shards, **TEXT).train), load(shards, **TEXT, **STREAM)
    steps = take(data, BatchSettings(records=4), len(whole))
    assert sorted(epoch(steps, 1)) == sorted(epoch(steps, 2)) == sorted(whole) and epoch(steps, 1) != epoch(steps, 2)
    assert sum(len(samples) < 4 for samples, after in steps if after.epoch == 1) <= 1
    assert steps[:3] != take(data, BatchSettings(records=4, seed=1), 3)
    assert epoch(take(data, BatchSettings(shuffle=False), 30), 1) == whole
    assert [pairs(corpus, [record])[0] for corpus, record in data.records()] == whole


@pytest.mark.parametrize(
    ("settings", "joined"),
    [
        (BatchSettings(records=5), False),
        (BatchSettings(records=3), True),
        (BatchSettings(tokens=96, row_tokens=48), False),
        (BatchSettings(tokens=96, bucket_records=6, multiple=2), False),
    ],
)
@pytest.mark.quick_every(3)
def test_a_stream_resumes_after_any_step(shards, settings, joined):
    data = load(shards, concatenate=joined, **TEXT, **STREAM)
    steps = take(data, settings, 40)
    assert steps[-1][1].epoch > 1
    for taken, (_, after) in enumerate(steps[:-3], start=1):
        assert take(data, settings, 3, after) == steps[taken : taken + 3]


def test_resuming_reads_only_from_its_buffer_on(tmp_path, monkeypatch):
    path = write_lines(tmp_path / "d.jsonl", [{"text": f"row {number}"} for number in range(500)])
    data, settings = load(path, **TEXT, **STREAM), BatchSettings(records=5)
    *_, (_, after), expected = take(data, settings, 81)
    path.write_bytes(b"\xff" * (size := after.cursors[0][4]) + path.read_bytes()[size:])
    calls, tokenize = [], RowTokenizer.__call__
    monkeypatch.setattr(RowTokenizer, "__call__", lambda *arguments: calls.append(1) or tokenize(*arguments))
    assert take(data, settings, 1, after) == [expected] and len(calls) <= 31


def test_a_blend_of_text_and_chat_keeps_its_weights_and_resumes(shards):
    blend = {
        "web": {"path": str(shards / "a.jsonl"), "kind": "text", "weight": 3},
        "chat": {"path": str(ORDERS), "weight": 1},
    }
    data = prepare_data(DataSources.of(DatasetConfig(blend=blend, streaming=True, shuffle_buffer=8)), tiny_tokenizer())
    steps = take(data, BatchSettings(records=4), 10)
    assert sum(labels[1] == -100 for samples, _ in steps for _, labels in samples) == 10
    assert take(data, BatchSettings(records=4), 5, steps[4][1]) == steps[5:]


def test_a_hub_set_streams_with_its_first_rows_held_out(tmp_path):
    for number in range(2):
        pq.write_table(pa.Table.from_pylist(rows(number)), tmp_path / f"train-0000{number}-of-00002.parquet")
    card = "---\nconfigs:\n- config_name: default\n  data_files:\n  - split: train\n    path: train-*\n---\n"
    (tmp_path / "README.md").write_text(card)
    slices = {"split": "train[4:]", "eval_split": "train[:4]"}
    whole, data = load(tmp_path, **TEXT, **slices), load(tmp_path, **TEXT, **STREAM, **slices)
    assert pairs(data.held_out[""]) == pairs(whole.held_out[""])
    assert sorted(epoch(take(data, BatchSettings(), 9), 1)) == sorted(pairs(whole.train))
    with pytest.raises(UserError, match="length is not known"):
        load(tmp_path, split="train[:10%]", **TEXT, **STREAM)


def test_a_url_is_read_from_a_mark(tmp_path):
    url = write_lines(tmp_path / "d.jsonl", rows(0)).as_uri()
    read = list(files.read_from(url, url, None, files.FilePosition()))
    assert [row.fields() for row, _ in read] == rows(0) and list(files.read_from(url, url, None, read[3][1])) == read[
        4:
    ]


def test_a_missing_shard_is_an_error_unless_skipping_is_asked_for(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("app.data.sources.shards.LOCAL_WAITS", (0, 0))
    paths = [write_lines(tmp_path / f"part-{number}-of-3.jsonl", rows(number)) for number in range(3)]
    strict, lenient = (load(tmp_path, skip_missing_shards=skip, **TEXT, **STREAM) for skip in (False, True))
    paths[1].unlink()
    with pytest.raises(UserError, match="part-1-of-3.jsonl.*dataset.skip_missing_shards=true"):
        take(strict, BatchSettings(), 9)
    with pytest.raises(UserError, match="part-1-of-3.jsonl.*dataset.skip_missing_shards=true"):
        load(tmp_path, **TEXT, **STREAM)
    steps = list(itertools.islice(all_steps(lenient.train, BatchSettings()), 6))
    assert any("MISSING_SHARD" in step.corpus.parts[0].store.issue_counts.counts for step in steps)
    relisted = load(tmp_path, skip_missing_shards=True, **TEXT, **STREAM)
    assert (
        take(relisted, BatchSettings(), 6) == take(lenient, BatchSettings(), 6) and "missing" in capsys.readouterr().err
    )


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("rule", ["scor != 0", "scor > 0", "score > 0 or scor > 0"])
def test_a_filter_on_a_column_that_does_not_exist_is_refused(tmp_path, streaming, rule):
    path = write_lines(tmp_path / "d.jsonl", [{"text": "a b", "score": 1}] * 30)
    with pytest.raises(UserError, match="names the column `scor`"):
        load(path, filter=rule, **TEXT, **STREAM if streaming else {})


def test_a_streams_filter_may_name_a_column_that_only_later_rows_have(tmp_path, monkeypatch):
    path = write_lines(tmp_path / "d.jsonl", [{"text": "a b"}] * 30 + [{"text": "c d", "spam": True}])
    assert len(list(load(path, filter="spam != true", **TEXT, **STREAM).records())) == 30
    monkeypatch.setattr("app.data.stream.SEARCHED_ROWS", 20)
    with pytest.raises(UserError, match="none of the stream's first 20 records"):
        load(path, filter="spam != true", **TEXT, **STREAM)


def test_a_stream_that_gives_nothing_ends_with_the_cause(tmp_path):
    with pytest.raises(UserError, match="gave no record.\n.*no tokens to train on"):
        load(write_lines(tmp_path / "d.jsonl", [{"text": ""}]), **TEXT, **STREAM)
