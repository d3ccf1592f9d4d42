"""Whether a job fits, and what would make it. No weights exist."""

import random
import re
from dataclasses import replace

import pytest

from app.messages import UserError
from benchmarks import budgets
from benchmarks.models import SHAPES, config_of, word_tokenizer
from benchmarks.workloads import chat, words
from tests.helpers import train, write_lines


@pytest.fixture
def dry_run(tmp_path, capsys):
    def said(model, overrides, tokens=4096, dry=True):
        config_of(SHAPES[model]).save_pretrained(tmp_path)
        word_tokenizer().save_pretrained(tmp_path)
        rng = random.Random(0)
        data = write_lines(tmp_path / "d.jsonl", [chat(words(rng, 4, 0), words(rng, tokens - 64, 0))] * 2)
        settings = f"model.name_or_path={tmp_path} dataset=chat dataset.path={data} dataset.max_length={tokens}"
        train(tmp_path / "out", settings, f"train.dry_run={dry}", overrides)
        return capsys.readouterr().out

    return said


@pytest.mark.parametrize(
    ("model", "overrides", "tokens", "expected"),
    [
        pytest.param(
            "Qwen3-8B",
            "train.device_memory=14",
            4096,
            ["lora.rank=16 model.quantize=nf4", "parallel.dp="],
            marks=pytest.mark.long,
        ),
        ("Qwen3-8B", "train.device_memory=79 parallel.dp=4", 4096, ["parallel.shard=true"]),
        ("Qwen3-0.6B", "train.device_memory=16 train.activation_checkpointing=false", 16384, ["checkpointing=null"]),
        ("Qwen3-0.6B", "train.device_memory=8 parallel.dp=4 lora.rank=8", 2**17, ["parallel.cp="]),
        pytest.param(
            "Qwen3-30B-A3B",
            "train.device_memory=79 parallel.dp=4",
            4096,
            ["lora.rank=16", "parallel.ep=8"],
            marks=pytest.mark.long,
        ),
    ],
)
@pytest.mark.quick_every(7)
def test_each_change_that_is_offered_fits_with_its_estimate(dry_run, model, overrides, tokens, expected):
    said = dry_run(model, overrides, tokens)
    assert "The job does not fit" in said and "GPU, bf16" in said and re.search(r"Disk: .* free", said)
    offered = re.findall(r"^  (\S+=.*)\n +([\d.]+) GiB a rank", said, re.MULTILINE)
    assert all(part in changes for part, (changes, _) in zip(expected, offered, strict=True))
    for changes, need in offered:
        assert re.search(f"The job fits: .* estimated {need} of", dry_run(model, f"{overrides} {changes}", tokens))


@pytest.mark.long
def test_offloading_and_tiling_are_chosen_only_where_memory_asks(dry_run):
    qlora = "lora.rank=16 model.quantize=nf4 train.device_memory="
    assert not re.search("train.offload|train.tile", dry_run("Qwen3-0.6B", qlora + "79", 32768))
    assert "train.offload_activations=true train.tile_mlp=true" in dry_run("Qwen3-0.6B", qlora + "5", 32768)


@pytest.mark.long
def test_a_real_run_that_cannot_fit_is_refused_before_it_needs_weights(dry_run, tmp_path):
    with pytest.raises(UserError, match=r"(?s)does not fit.*lora.rank=16.*add train.device_memory=\d"):
        dry_run("Qwen3-8B", "train.device_memory=60", dry=False)
    assert not (tmp_path / "out" / "metrics.jsonl").exists()


@pytest.mark.long
@pytest.mark.parametrize("budget", budgets.BUDGETS.values(), ids=budgets.BUDGETS)
def test_qlora_fits_the_budgets_that_the_manual_states(dry_run, budget):
    assert re.search("The job (barely )?fits", dry_run(budget.model, " ".join(budget.settings()), budget.tokens))


@pytest.mark.long
@pytest.mark.parametrize("name", ["8b-4k", "30b-4k"])
def test_the_estimate_is_near_a_count_of_live_tensors(tmp_path, name):
    """Enough layers to show one that keeps its input on the device."""
    budget = budgets.BUDGETS[name]
    budget = replace(budget, overrides=f"{budget.overrides} train.offload_activations=true train.tile_mlp=true")
    estimated, counted = map(float, budgets.row(budget, tmp_path, num_hidden_layers=12)[4:6])
    assert counted <= estimated <= 1.1 * counted
