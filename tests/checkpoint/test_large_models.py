"""Runs with EP, adapters on experts, NF4, 8-bit Adam and frozen weights: what they save, resume and export."""

import json
import shutil
import sys

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from app.messages import UserError
from app.model.description import ModelDescription
from app.model.weights.reading import ExpertShare, read_weights
from app.model.weights.stored import StoredTensors, weight_files
from tests.helpers import (
    ORDERS,
    configure,
    exported,
    load,
    metrics,
    pairs,
    save_tiny,
    stock_model,
    tiny_tokenizer,
    train,
)

SETTINGS = f"""dataset=chat dataset.path={ORDERS} dataset.split='train[:24]' dataset.eval_split='train[-3:]'
    train.batch_size=6 optimizer.lr=1e-2 optimizer.eps=1e-4 optimizer.max_grad_norm=0.1 checkpoint.every=2"""
EP2 = "parallel.dp=2 parallel.shard=true parallel.ep=2"
EP4 = "parallel.dp=2 parallel.cp=2 parallel.shard=true parallel.ep=4"
FAMILIES = ["qwen3_moe", "qwen3_5_moe", "gpt_oss", "deepseek_v3", "nemotron_h"]


def resumed(run, folder, *overrides):
    """From the checkpoint of step 2 of 4."""
    shutil.copytree(run, folder, ignore=shutil.ignore_patterns("model", "adapter", "step-00000004"))
    train(folder, *overrides)
    return folder


def series(run, name):
    return [line[name] for line in metrics(run)[0]]


@pytest.mark.long
@pytest.mark.parametrize(
    ("method", "first", "then"),
    [
        ("", EP2, EP4.replace("ep=4", "ep=2")),
        ("optimizer=adamw8bit", EP4.replace("ep=4", "ep=2"), "parallel.dp=1"),
        ("lora.rank=4 lora.experts=true model.quantize=nf4", EP2, EP4),
    ],
)
def test_a_run_under_ep_resumes_at_another_degree_and_exports_what_one_rank_does(tmp_path, capfd, method, first, then):
    settings = f"model.name_or_path={save_tiny(tmp_path / 'base', 'qwen3_moe')} {SETTINGS} {method}"
    train(one := tmp_path / "one", settings)
    train(split := tmp_path / "split", settings, first)
    assert "While redistributing" not in capfd.readouterr().err
    for run in (split, resumed(split, tmp_path / "resumed", settings, then)):
        for name in ("loss", "grad_norm", "expert_load"):
            assert series(run, name) == pytest.approx(series(one, name), rel=1e-3)
        # Rounding may change a few of 8-bit Adam's codes.
        torch.testing.assert_close(
            exported(run / "model"), exported(one / "model"), rtol=0, atol=2e-3 if "8bit" in method else 2e-5
        )
        assert json.loads((run / "answers.json").read_text()) == json.loads((one / "answers.json").read_text())


@pytest.mark.parametrize("family", FAMILIES)
def test_a_rank_reads_only_its_own_experts(tmp_path, monkeypatch, family):
    base = configure(f"model.name_or_path={save_tiny(tmp_path, family)}").model
    read, share = [], StoredTensors.share
    monkeypatch.setattr(StoredTensors, "share", lambda *given: read.append(found := share(*given)) or found)
    own, whole = dict(read_weights(ModelDescription(base), weight_files(base), ExpertShare(1, 2))), exported(tmp_path)
    for name, tensor in own.items():
        assert torch.equal(tensor, whole[name].chunk(2)[1] if ".experts." in name else whole[name])
    assert sum(tensor.numel() for tensor in read) == sum(tensor.numel() for tensor in own.values())


@pytest.mark.parametrize(
    ("family", "quantize"), [*((family, "null") for family in FAMILIES), ("qwen3_moe", "nf4"), ("gpt_oss", "nf4")]
)
@pytest.mark.long
def test_an_adapter_on_experts_loads_in_peft_and_equals_the_merged_export(tmp_path, family, quantize):
    base = save_tiny(tmp_path / "base", family)
    own = f"lora.rank=2 lora.experts=true model.quantize={quantize} train.max_steps=2 train.show_answers=0"
    train(tmp_path, f"model.name_or_path={base}", SETTINGS, own)
    adapted, merged = (
        peft.PeftModel.from_pretrained(stock_model(base), tmp_path / "adapter"),
        exported(tmp_path / "model"),
    )
    torch.testing.assert_close(adapted.merge_and_unload().state_dict(), merged)
    original = exported(base)
    experts = [name for name in merged if ".experts." in name and name.endswith("_proj")]
    assert experts and not any(torch.equal(merged[name], original[name]) for name in experts)


@pytest.mark.long
def test_the_experts_load_is_that_of_the_stock_router(tmp_path):
    base = save_tiny(tmp_path / "base", "qwen3_moe")
    train(tmp_path, f"model.name_or_path={base}", SETTINGS, "train.batch_size=24 train.activation_checkpointing=true")
    model, counts = stock_model(base), torch.zeros(2, 4)
    for input_ids, _ in pairs(load(ORDERS, tiny_tokenizer("forgetful"), split="train[:24]").train):
        for layer, logits in enumerate(model(torch.tensor([input_ids]), output_router_logits=True).router_logits):
            counts[layer] += logits.topk(2).indices.flatten().bincount(minlength=4)
    assert series(tmp_path, "expert_load") == pytest.approx([(counts.amax(1) / counts.mean(1)).max().item()])


@pytest.mark.parametrize("method", ["optimizer=adamw8bit", "lora.rank=4 model.quantize=nf4", "model.freeze=[mlp]"])
@pytest.mark.long
def test_a_resume_is_bit_for_bit_and_no_other_method_may_take_it_over(tmp_path, qwen, method):
    settings = f"model.name_or_path={qwen} {SETTINGS} train.show_answers=0"
    train(run := tmp_path / "run", settings, method)
    again = resumed(run, tmp_path / "again", settings, method)
    torch.testing.assert_close(exported(again / "model"), exported(run / "model"), rtol=0, atol=0)
    with pytest.raises(UserError, match=r"optimizer.name \(|model.quantize \(|model.freeze \("):
        resumed(run, tmp_path / "other", settings, "lora.rank=4" if "lora" in method else "")


@pytest.mark.long
def test_frozen_weights_have_no_state_and_leave_as_they_came(tmp_path, qwen):
    own = "model.freeze=[lm_head,layers.0.*_proj] train.precision=bf16 train.max_steps=2"
    train(tmp_path, f"model.name_or_path={qwen}", SETTINGS, own)
    before, after = (load_file(folder / "model.safetensors") for folder in (qwen, tmp_path / "model"))
    frozen = {name for name in before if "embed_tokens" in name or ("layers.0." in name and "_proj" in name)}
    assert {name for name in before if torch.equal(before[name], after[name])} == frozen
    saved = dcp.FileSystemReader(tmp_path / "checkpoints" / "step-00000002").read_metadata().state_dict_metadata
    assert {name.split("/")[1] for name in saved if not name.startswith("random")} == before.keys() - frozen


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("qwen3", "model.quantize=nf4", "lora.rank=16"),
        ("qwen3", "model.freeze=[embed]", "no parameter matches embed"),
        ("qwen3", "model.freeze=[*]", "nothing to train"),
        ("qwen3", "model.freeze=[mlp] lora.rank=4", "lora.targets"),
        ("qwen3", "lora.rank=4 lora.experts=true", "no fused experts"),
        ("qwen3", EP2, "no fused experts"),
        ("qwen3_moe", "parallel.dp=2 parallel.ep=2", "parallel.shard=true"),
        ("qwen3_moe", "parallel.dp=3 parallel.shard=true parallel.ep=2", "must divide"),
        ("qwen3_moe", "parallel.dp=3 parallel.shard=true parallel.ep=3", "the 4 experts"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_with_its_fix(tmp_path, family, overrides, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path / "out", f"model.name_or_path={save_tiny(tmp_path / 'base', family)}", SETTINGS, overrides)


@pytest.mark.parametrize(
    ("package", "overrides", "extra"),
    [("bitsandbytes", "lora.rank=4 model.quantize=nf4", "nf4"), ("torchao", "optimizer=adamw8bit", "adam8bit")],
)
def test_a_missing_extra_is_named(tmp_path, qwen, monkeypatch, package, overrides, extra):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(UserError, match=rf"pip install 'spanloom\[{extra}\]'"):
        train(tmp_path, f"model.name_or_path={qwen}", SETTINGS, overrides)
