import itertools
import random

import pytest

from app.batching import sampler
from app.batching.batcher import Batcher
from app.batching.sampler import all_steps, count_steps, epoch_steps
from app.config import CollatorConfig, DatasetKind, Layout
from app.config.batches import BatchSettings, RunLength
from tests.helpers import ORDERS, configure, load, resolved, tiny_tokenizer, write_lines


@pytest.fixture(scope="module")
def corpus():
    """Some of its records give two samples."""
    return load(ORDERS, tiny_tokenizer("forgetful")).train


@pytest.mark.parametrize(
    "settings",
    [
        BatchSettings(records=7),
        BatchSettings(tokens=500),
        BatchSettings(tokens=1024, row_tokens=256),
        BatchSettings(tokens=480, row_tokens=160),  # some records need two rows
        BatchSettings(tokens=2048, bucket_records=90, multiple=4),
    ],
)
def test_an_epoch_holds_each_record_once_and_whole(corpus, settings):
    steps = list(epoch_steps(corpus, settings, 1))
    assert sorted(record for step in steps for record in step.records) == list(range(400))
    assert sorted(sample for step in steps for sample in step.samples) == list(range(len(corpus.lengths)))
    for step in steps:
        assert corpus.lengths[list(step.samples)].sum() <= (settings.tokens or 10**9)
        if settings.row_tokens:
            assert sorted(sample for row in step.rows for sample in row) == sorted(step.samples)
            assert all(corpus.lengths[list(row)].sum() <= settings.row_tokens for row in step.rows)
    assert steps == list(epoch_steps(corpus, settings, 1))
    assert steps[0].records != next(epoch_steps(corpus, settings, 2)).records


@pytest.mark.parametrize("size", ["train.batch_size=7", "train.batch_tokens=4096"])
def test_without_a_shuffle_the_order_is_the_splits(corpus, size):
    steps = epoch_steps(corpus, BatchSettings.of(configure(size, "train.shuffle=false")), 1)
    assert [record for step in steps for record in step.records] == list(range(400))


def trained_steps(corpus, *overrides):
    """For each step of an epoch, the samples that reach any micro-batch of any rank."""
    config = resolved(*overrides)
    batcher = Batcher(config.collator, 0, config.topology.dp, config.topology.cp)
    steps = epoch_steps(corpus, config.batches, 1)
    passes = ([batcher.passes(step, rank, cp_rank=0) for rank in range(batcher.dp)] for step in steps)
    return [sorted(at for rank in step for [batch] in rank for at in batch.sample_ids) for step in passes]


@pytest.mark.parametrize("size", ["train.batch_size=50", "train.batch_tokens=4096"])
@pytest.mark.parametrize(
    "layout", ["collator=bshd", "collator=packed", "collator.max_tokens=300", "parallel.cp=3", "parallel.dp=2"]
)
def test_steps_do_not_depend_on_the_layout(corpus, size, layout):
    expected = trained_steps(corpus, size)
    assert trained_steps(corpus, size, layout) == expected and len(expected) > 5


def test_row_tokens_gives_any_collator_the_steps_of_packed(corpus):
    short = ["train.batch_tokens=1024", "dataset.max_length=256"]
    packed = trained_steps(corpus, *short, "collator=packed", "collator.max_tokens=256")
    assert packed == trained_steps(corpus, *short, "train.row_tokens=256") != trained_steps(corpus, *short)


@pytest.mark.parametrize("cp", [1, 3])
def test_packing_ahead_fills_whole_rows(tmp_path, cp):
    rng = random.Random(0)  # about GSM8K's lengths
    rows = [{"prompt": "Q", "completion": "z" * int(rng.lognormvariate(5.2, 0.33))} for _ in range(3000)]
    corpus = load(write_lines(tmp_path / "d.jsonl", rows), kind=DatasetKind.prompt_completion).train
    batcher = Batcher(CollatorConfig(Layout.packed, 2048, share_prefixes=False), 0, dp=1, cp=cp)
    steps = epoch_steps(corpus, BatchSettings(tokens=8192, row_tokens=2048), 1)
    counts = [len(batcher.assign(step).ranks[0]) for step in steps]
    assert set(counts[:-1]) == {4}
    assert corpus.lengths.sum() / (sum(counts) * 2048) >= 0.99


@pytest.mark.parametrize(
    "settings", [BatchSettings(records=7), BatchSettings(tokens=1024, row_tokens=256), BatchSettings(tokens=900)]
)
def test_a_large_epoch_goes_window_by_window_and_resumes_after_any_step(monkeypatch, settings):
    monkeypatch.setattr(sampler, "_WHOLE_EPOCH", 50)
    monkeypatch.setattr(sampler, "_WINDOW", 30)
    data = load(ORDERS, max_records=100)
    count = count_steps(data.train, settings, RunLength(epochs=2))
    steps = list(itertools.islice(all_steps(data.train, settings), count))
    assert sorted(record for step in steps for record in step.records) == sorted([*range(100)] * 2)
    assert settings.tokens or [len(step.records) for step in steps] == ([7] * 14 + [2]) * 2
    for taken, step in enumerate(steps, start=1):
        assert list(itertools.islice(all_steps(data.train, settings, step.after), count - taken)) == steps[taken:]


def test_dynamic_batches_fill_a_padded_budget_with_a_multiple_of_rows(tmp_path):
    rng = random.Random(0)
    rows = [{"prompt": "Q", "completion": "z" * min(int(rng.lognormvariate(4, 0.8)) + 1, 400)} for _ in range(1003)]
    corpus = load(write_lines(tmp_path / "d.jsonl", rows), kind=DatasetKind.prompt_completion).train
    steps = list(epoch_steps(corpus, BatchSettings(tokens=2048, bucket_records=500, multiple=4), 1))
    padded = [len(step.samples) * corpus.lengths[list(step.samples)].max() for step in steps]
    assert max(padded) <= 2048 and corpus.lengths.sum() / sum(padded) > 0.85
    batcher = Batcher(CollatorConfig(Layout.bshd, 2048, share_prefixes=False), 0, dp=2)
    sizes = [len(members) for step in steps for rank in batcher.assign(step).ranks for members in rank]
    assert [size % 4 for size in sizes if size % 4] == [3] and sum(sizes) == 1003
