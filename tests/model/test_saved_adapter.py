"""Going on with an adapter, Spanloom's own or one that peft saved."""

import math

import peft
import pytest
import torch
from transformers import AutoTokenizer

from app.messages import UserError
from tests.helpers import (
    ORDERS,
    TEMPLATES,
    evaluate,
    exported,
    load,
    metrics,
    pairs,
    reference_loss,
    save_tiny,
    stock_model,
    train,
    write_lines,
)

SETTINGS = f"""dataset=chat dataset.path={ORDERS} dataset.split='train[:4]' dataset.eval_split='train[-2:]'
    train.batch_size=2 optimizer.lr=1e-2 train.show_answers=0"""


def saved_by_peft(folder, base, **settings):
    torch.manual_seed(1)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False} | settings
    model = peft.get_peft_model(stock_model(base), peft.LoraConfig(**settings))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "trainable_tokens" in name:
                parameter.normal_(std=0.1)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.eval()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {"target_modules": "all-linear", "use_rslora": True, "rank_pattern": {"up_proj": 2}}),
        ("llama", {"trainable_token_indices": [2, 1], "alpha_pattern": {"v_proj": 1}}),
        ("qwen3_5", {"target_modules": ["q_proj", "in_proj_qkv"]}),
        ("qwen3_moe", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
        ("gpt_oss", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    ],
)
def test_pefts_adapter_starts_where_it_was_and_trains_on(tmp_path, family, settings):
    base = save_tiny(tmp_path / "base", family)
    theirs = saved_by_peft(tmp_path / "theirs", base, **settings)
    train(out := tmp_path / "out", f"model.name_or_path={tmp_path / 'theirs'}", SETTINGS)
    samples = pairs(load(ORDERS, AutoTokenizer.from_pretrained(base), split="train[-2:]").train)
    ours = peft.PeftModel.from_pretrained(stock_model(base), out / "adapter")
    expected = [reference_loss(model, samples).item() for model in (theirs, ours)]
    assert [line["eval_loss"] for line in metrics(out)[1]] == pytest.approx(expected, rel=1e-5)
    assert expected[1] < expected[0]
    torch.testing.assert_close(exported(out / "model"), ours.merge_and_unload().state_dict())


def test_our_adapter_brings_its_template_and_its_new_tokens(tmp_path, qwen):
    template = tmp_path / "t.jinja"
    template.write_text((TEMPLATES / "appending.jinja").read_text().replace("<|im_end|>", "<|over|>"))
    train(
        first := tmp_path / "first", f"model.name_or_path={qwen} lora.rank=2 dataset.chat_template={template}", SETTINGS
    )
    template.unlink()
    reached = metrics(first)[1][-1]["eval_loss"]
    assert evaluate(tmp_path / "scored", f"model.name_or_path={first}/adapter", SETTINGS).eval_loss == pytest.approx(
        reached
    )
    train(second := tmp_path / "second", f"model.name_or_path={first}/adapter lora.merge=false", SETTINGS)
    assert metrics(second)[1][0]["eval_loss"] == pytest.approx(reached)
    for name in ("adapter_config.json", "tokenizer.json", "chat_template.jinja", "generation_config.json"):
        assert (second / "model" / name).read_text() == (first / "adapter" / name).read_text()


def test_under_dpo_the_reference_is_the_base_with_that_adapter(tmp_path, qwen):
    """The plain base's reference is in the cache by then."""
    path = write_lines(tmp_path / "d.jsonl", [{"prompt": "Q", "chosen": " a", "rejected": " bb"}])
    saved_by_peft(tmp_path / "theirs", qwen)
    for number, model in enumerate([f"{qwen} lora.rank=4", tmp_path / "theirs"]):
        train(
            tmp_path / str(number), f"model.name_or_path={model} dataset=preference objective=dpo dataset.path={path}"
        )
        [step] = metrics(tmp_path / str(number))[0]
        assert (step["loss"], step["reward_chosen"]) == pytest.approx((math.log(2), 0), abs=1e-6)


@pytest.mark.parametrize(
    ("settings", "overrides", "message"),
    [
        ({"use_dora": True}, "", "use_dora=True.*merge_and_unload"),
        ({"modules_to_save": ["norm"]}, "", "modules_to_save"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "", "embed_tokens.*cannot train"),
        ({}, "lora.rank=8", "has its own"),
    ],
)
def test_an_adapter_that_cannot_be_continued_as_it_is_is_refused(tmp_path, qwen, settings, overrides, message):
    saved_by_peft(tmp_path / "theirs", qwen, **settings)
    with pytest.raises(UserError, match=message):
        train(tmp_path / "out", f"model.name_or_path={tmp_path / 'theirs'}", SETTINGS, overrides)
