"""Where the user has chosen no collator or head, the one that works is taken."""

import pytest
from omegaconf import OmegaConf

from app import preview
from app.messages import UserError
from app.model.traits import Architecture
from tests.helpers import ORDERS, configure, load, metrics, pairs, reference_loss, save_tiny, stock_model, train

SHORT = f"dataset=chat dataset.path={ORDERS} dataset.max_records=3 train.max_steps=1 train.show_answers=0"


def assert_first_loss_is_the_stock_models(out, folder):
    expected = reference_loss(stock_model(folder), pairs(load(ORDERS, max_records=3).train))
    assert metrics(out)[0][0]["loss"] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("family", "key", "taken", "given"),
    [
        ("bloom", "collator.layout", "collator=bshd", "collator=thd"),
        ("dory", "model.head", "model.head=stock", "model.head=chunked"),
    ],
)
@pytest.mark.long
def test_the_run_and_the_preview_take_the_one_that_works(tmp_path, capsys, family, key, taken, given):
    settings = f"model.name_or_path={save_tiny(tmp_path / 'model', family, chat='appending')} {SHORT}"
    train(out := tmp_path / "out", settings)
    assert f"Using {taken}" in capsys.readouterr().out
    assert taken.endswith(OmegaConf.select(OmegaConf.load(out / "config.yaml"), key))
    assert_first_loss_is_the_stock_models(out, tmp_path / "model")
    preview.run(configure(*settings.split()))
    assert f"Using {taken}" in capsys.readouterr().out
    with pytest.raises(UserError, match=f"Add {taken}"):
        train(tmp_path / "refused", settings, given)


def test_what_only_the_start_up_check_shows_is_taken_there(tmp_path, capsys):
    settings = f"model.name_or_path={save_tiny(tmp_path / 'model', 'doge', chat='appending')} {SHORT}"
    train(tmp_path / "out", settings)
    assert "`attention_mask`, which Spanloom does not follow. Using collator=bshd" in capsys.readouterr().out
    assert OmegaConf.load(tmp_path / "out" / "config.yaml").collator.layout == "bshd"
    assert_first_loss_is_the_stock_models(tmp_path / "out", tmp_path / "model")


def test_a_fault_in_an_estimate_is_not_hidden(tmp_path, qwen, monkeypatch):
    monkeypatch.setattr(Architecture, "sizes", property(lambda _: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, f"model.name_or_path={qwen} {SHORT}")


def test_config_yaml_has_the_head_that_only_the_start_up_check_finds(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Architecture, "logit_scale", 1.0)
    train(tmp_path / "out", f"model.name_or_path={save_tiny(tmp_path / 'model', 'cohere')} {SHORT}")
    assert "does not know. Using model.head=stock" in capsys.readouterr().out
    assert OmegaConf.load(tmp_path / "out" / "config.yaml").model.head == "stock"


def test_parameters_that_get_no_gradient_are_named(tmp_path, capsys):
    train(tmp_path / "out", f"model.name_or_path={save_tiny(tmp_path / 'm', 'gpt2', add_cross_attention=True)} {SHORT}")
    assert "got no gradient in this step, such as transformer.h.0.crossattention" in capsys.readouterr().err
