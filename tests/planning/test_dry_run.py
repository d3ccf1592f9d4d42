import re

import numpy as np
import pytest

from app.batching.batcher import Batcher
from app.config import CollatorConfig
from app.data.sample import Sample
from app.planning.footprint import RankLoad
from benchmarks import layouts
from tests.helpers import ORDERS, ROOT, chat, load, tiny_config, tiny_model, tiny_tokenizer, train, write_lines


@pytest.mark.long
def test_a_dry_run_needs_no_weights_and_counts_what_a_run_would_take(tmp_path, capsys):
    tiny_config("qwen3").save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    settings = f"""model.name_or_path={tmp_path / "model"} dataset=chat dataset.path={ORDERS} train.epochs=2
        train.batch_size=64 train.dry_run=true parallel.dp=32 parallel.cp=2 parallel.machines=8 parallel.shard=true"""
    train(tmp_path / "out", settings)
    said, corpus = capsys.readouterr().out, load(ORDERS).train
    assert f"Steps: 14\nTokens: {2 * corpus.lengths.sum():,}, of which {2 * corpus.supervised.sum():,} are" in said
    assert f"Parameters: {tiny_model('qwen3').num_parameters():,}" in said and "Micro-batches: 1 a step" in said
    assert len(re.findall(r"Estimated (memory|traffic) per .*: [\d.,]+ .iB", said)) == 2
    assert not (tmp_path / "out").exists()


@pytest.mark.long
def test_the_manual_has_the_estimates_as_they_are():
    assert "\n".join(layouts.table()) in (ROOT / "docs" / "scaling.md").read_text()


@pytest.mark.parametrize("cp", [1, 2, 8])
def test_the_tables_load_is_the_mean_of_a_real_plans(cp):
    batcher = Batcher(CollatorConfig(), 0, 1, cp)
    batch = batcher.collate([Sample(np.zeros(4096, np.int32), np.arange(4096) > 0)], share_prefixes=False)
    loads = [RankLoad.of([[batcher.shard(batch, rank)]]) for rank in range(cp)]
    for name, value in vars(layouts.one_document(4096, cp)).items():
        assert value == pytest.approx(sum(getattr(load, name) for load in loads) / cp, rel=0.2), name


def test_a_long_run_is_estimated_from_its_first_steps(tmp_path, qwen, capsys, monkeypatch):
    monkeypatch.setattr("app.planning.dry_run._STEPS_SURVEYED", 3)
    path = write_lines(tmp_path / "d.jsonl", [chat("q", "a")] * 9 + [chat("q", "z" * 700)])
    settings = f"model.name_or_path={qwen} dataset=chat dataset.path={path} train.dry_run=true train.shuffle=false"
    train(tmp_path, settings, "train.batch_size=2 train.epochs=1000000")
    said = capsys.readouterr().out
    assert "Steps: 5,000,000" in said and "going by the first 3" in said and re.search(r"of up to 7\d\d tokens", said)
