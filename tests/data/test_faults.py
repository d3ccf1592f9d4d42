"""Files that fail or change while they are read, and workers that are killed."""

import io
import os
import signal

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from app.config import DatasetConfig
from app.data.sources import shards
from app.data.sources.files import Unreadable
from app.data.store.entries import EntryMaker
from app.messages import UserError
from tests.helpers import ORDERS, chat, load, metrics, read_lines, train, write_lines

ROWS = [chat(f"q{number}", "a" * 200) for number in range(300)]


class ReadTimeout(Exception):
    """As httpx's is, this is no OSError."""


@pytest.mark.parametrize(("failures", "survives"), [(3, True), (10**6, False)])
def test_a_read_error_is_retried_from_the_last_row(tmp_path, monkeypatch, capsys, failures, survives):
    content, left = write_lines(tmp_path / "d.jsonl", ROWS).read_bytes(), iter(range(failures))

    class Flaky(io.BytesIO):
        def read1(self, size=-1):
            if self.tell() > 20_000 and next(left, None) is not None:
                raise ReadTimeout("timed out")
            return super().read1(size)

    monkeypatch.setattr(MemoryFileSystem, "_open", lambda *_, **__: Flaky(content))
    monkeypatch.setattr(shards, "REMOTE_WAITS", (0, 0, 0))
    rows = (row.fields() for row, _ in shards.Shard("memory://d.jsonl", "d", "d").rows(DatasetConfig()))
    if survives:
        assert list(rows) == ROWS and "Trying again" in capsys.readouterr().err
    else:
        with pytest.raises(Unreadable, match="ReadTimeout: timed out"):
            list(rows)


@pytest.mark.long
def test_ranks_that_read_different_records_save_and_stop(tmp_path, qwen):
    (code := tmp_path / "t.py").write_text(
        "import os\ndef f(row):\n    return None if row['id'] == 5 and os.environ.get('RANK') == '1' else row"
    )
    path = write_lines(tmp_path / "d.jsonl", [row | {"id": at} for at, row in enumerate(read_lines(ORDERS)[:16])])
    settings = f"""model.name_or_path={qwen} dataset=chat dataset.path={path} dataset.transform={code}:f parallel.dp=2
        dataset.streaming=true dataset.shuffle_buffer=4 train.batch_size=2 train.max_steps=6 train.show_answers=0"""
    with pytest.raises(UserError, match="ranks have read different records"):
        train(out := tmp_path / "out", settings)
    assert len(metrics(out)[0]) == 2 and [path.name for path in out.glob("checkpoints/*")] == ["step-00000002"]


@pytest.mark.parametrize("later", [ROWS[::-1], ROWS[:150]], ids=["rewritten", "shortened"])
def test_a_file_that_changes_while_it_is_tokenized_leaves_no_store(tmp_path, monkeypatch, later):
    path, chunk = write_lines(tmp_path / "d.jsonl", ROWS), EntryMaker.chunk
    monkeypatch.setattr(EntryMaker, "chunk", lambda *given: write_lines(path, later) and chunk(*given))
    with pytest.raises(UserError, match="d.jsonl changed while it was being tokenized"):
        load(path, workers=1, cache_dir=str(tmp_path / "cache"))
    assert not any(path.is_dir() for path in (tmp_path / "cache").iterdir())


def test_a_killed_worker_is_explained(tmp_path, monkeypatch):
    monkeypatch.setattr(EntryMaker, "chunk", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(UserError, match="was killed, most often for lack of memory.*dataset.workers=1"):
        load(write_lines(tmp_path / "d.jsonl", ROWS), workers=2)
