"""Where the split and the length limit are left open, the user's data arrives whole."""

import re

import pytest
from omegaconf import OmegaConf

from app import api
from app.cli.composition import to_config
from app.config.sources import DataSources
from app.messages import UserError
from tests.helpers import chat, configure, load, metrics, save_tiny, train, train_config, write_lines


@pytest.fixture(scope="module")
def hundred(tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("data") / "d.jsonl", [chat(f"Q{at}", "k") for at in range(100)])


def test_the_samples_slices_apply_only_to_the_sample(qwen, hundred):
    found = api.prepare([f"model.name_or_path={qwen}", f"dataset.path={hundred}"])
    assert (found.train.records, found.held_out) == (100, {})
    sources = DataSources.of(configure().dataset)
    assert [(s.config.split, s.config.shuffle_seed) for s in (*sources.train, *sources.held_out)] == [
        ("train[32:]", 42),
        ("train[:32]", 42),
    ]


@pytest.mark.parametrize("held_out", ["train[:10%]", "train[-7:]", "train[10:25]", "train[0:3]", "train[95%:100%]"])
@pytest.mark.parametrize("seed", [None, 3])
def test_what_is_held_out_is_not_trained_on_and_all_else_is(hundred, held_out, seed):
    data = load(hundred, eval_split=held_out, shuffle_seed=seed)
    rows = [corpus.source_index(at) for corpus in (data.train, data.held_out[""]) for at in range(len(corpus))]
    assert sorted(rows) == list(range(100))


def test_a_given_split_holds_and_holding_out_everything_is_refused(tmp_path, hundred):
    assert len(load(hundred, split="train", eval_split="train[:10]").train) == 100
    assert len(load(hundred, eval_path=str(hundred), eval_split="train[:10]").train) == 90
    with pytest.raises(UserError, match="what is left to train on.*dataset.split=train"):
        api.train([f"output_dir={tmp_path}", f"dataset.path={hundred}", "dataset.eval_split=train"])


@pytest.mark.parametrize(
    ("overrides", "kept"),
    [("", 3), ("dataset.max_length=2048", 1), ("collator=packed", 1), ("collator=packed collator.max_tokens=2560", 2)],
)
def test_a_chat_may_fill_the_models_context_or_the_row(tmp_path, overrides, kept):
    model = save_tiny(tmp_path / "model", max_position_embeddings=4096)
    path = write_lines(tmp_path / "d.jsonl", [chat("Q" * size, "k") for size in (9, 2500, 4000, 4200)])
    assert (
        api.prepare([f"model.name_or_path={model}", f"dataset.path={path}", *overrides.split()]).train.records == kept
    )


@pytest.mark.long
@pytest.mark.parametrize("longest", [900, 2500])
def test_steps_by_tokens_are_the_same_from_config_yaml_and_where_they_can_be_under_packed(tmp_path, qwen, longest):
    path = write_lines(tmp_path / "d.jsonl", [chat("Q" * size, "k") for size in (longest, 800, 700, 600, 500, 30, 20)])
    settings = f"model.name_or_path={qwen} dataset.path={path} train.batch_tokens=2048 train.show_answers=0"
    train(tmp_path / "first", settings)
    saved = OmegaConf.load(tmp_path / "first/config.yaml")
    train_config(to_config(OmegaConf.merge(saved, {"output_dir": str(tmp_path / "again")})))
    train(tmp_path / "packed", settings, "collator=packed")
    first, again, packed = (
        [line["tokens"] for line in metrics(tmp_path / name)[0]] for name in ("first", "again", "packed")
    )
    assert first == again and (first == packed) == (longest < 2048) and sum(first) > longest + 2650


@pytest.mark.long
def test_a_sample_too_long_for_the_memory_gets_the_length_that_fits_and_its_cost(tmp_path, capsys):
    model = save_tiny(tmp_path / "model", hidden_size=1536, intermediate_size=4096, max_position_embeddings=2**17)
    path = write_lines(tmp_path / "d.jsonl", [chat("Q" * size, "k") for size in (9, 20, 30, 100_000)])
    settings = f"model.name_or_path={model} dataset.path={path} train.device_memory=3 output_dir={tmp_path / 'out'}"
    with pytest.raises(UserError, match="would drop or cut 1 of 4 samples, which hold 25.0%") as refusal:
        api.train(settings.split())
    shorter = re.search(r"(dataset.max_length=\d+) would fit", str(refusal.value))[1]
    api.train([*settings.split(), shorter, "train.dry_run=true"])
    assert "The job fits" in capsys.readouterr().out
