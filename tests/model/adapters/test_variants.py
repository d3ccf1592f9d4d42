"""These tests compare `all-linear`, rsLoRA, DoRA and `modules_to_save` with plain peft on the stock model."""

import json
import math
import shutil

import peft
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from app import api
from app.messages import UserError
from app.model.adapters.notes import serving_advice
from app.model.build import model_shape
from app.model.description import ModelDescription
from app.model.kernels.stage import swappable
from app.model.vocabulary import NewTokens
from tests.helpers import (
    engine_on_one_rank,
    evaluate,
    exported,
    metrics,
    pairs,
    reference_loss,
    resolved,
    save_tiny,
    stock_model,
    tiny_model,
    train,
    write_lines,
)
from tests.model.adapters.test_saved_adapter import SETTINGS, held_out_loss
from tests.training.cases import RECOMPUTED, Bench, assert_close_in_bf16, assert_matches_stock
from tests.training.references import adapter_values, round_to_nf4

DORA, RSLORA = "lora.use_dora=true", "lora.use_rslora=true"
ALL_THREE = f"lora.rank=4 lora.targets=all-linear {DORA} {RSLORA} lora.modules_to_save=[embed_tokens,lm_head,norm]"
# qwen3 ties its head. gpt2 has biases, and stores its weights transposed.
CASES = {
    "all-three": ("qwen3", "related", [*ALL_THREE.split(), RECOMPUTED]),
    "transposed": ("gpt2", "related", ["lora.rank=4", DORA, "lora.targets=[all-linear]", "lora.modules_to_save=[mlp]"]),
    "nf4": ("llama", "related", ["lora.rank=4", DORA, "model.quantize=nf4"]),
}


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


class PeftBench(Bench):
    def _reference(self, name, adapted=()):
        config, data = self.prepared(name)
        lora, model = config.lora, stock_model(config.model.name_or_path)
        if config.model.quantize:
            round_to_nf4(model)
        settings = {key: getattr(lora, key) for key in ("use_dora", "use_rslora", "modules_to_save")}
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", **settings))
        model = model.base_model.model
        model.load_state_dict(dict(adapter_values(model)), strict=False)
        loss = reference_loss(model, pairs(data.train))
        loss.backward()
        trained = ((key, own.grad) for key, own in model.named_parameters() if own.grad is not None)
        return loss.item(), {key.replace(".modules_to_save.default", ""): own for key, own in trained}, None


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return PeftBench(tmp_path_factory.mktemp("variants"), "fp32", "cpu", CASES)


@pytest.mark.parametrize(
    ("layout", "case"),
    [long("one", "all-three"), long("one", "transposed"), long("cp2-fsdp", "all-three"), long("cp2-fsdp", "nf4")],
)
def test_loss_and_raw_gradients_are_pefts(bench, layout, case):
    assert_matches_stock(bench, case, bench.results(layout, case))


@pytest.mark.long
def test_sharded_gradients_in_bf16_are_near_pefts(tmp_path):
    bench = PeftBench(tmp_path, "bf16", "cpu", CASES)
    assert_close_in_bf16(bench, "all-three", bench.results("cp2-fsdp", "all-three"))


def test_dora_with_dropout_gives_pefts_output_from_the_same_random_numbers():
    ours = engine_on_one_rank(tiny_model("phi"), "lora.rank=4", DORA, "lora.dropout=0.5", "train.precision=fp32").model
    settings = peft.LoraConfig(r=4, lora_alpha=8, lora_dropout=0.5, use_dora=True, target_modules="all-linear")
    theirs = peft.get_peft_model(tiny_model("phi"), settings).base_model.model.train()
    inputs, outputs = torch.randn(5, 48), []
    for model in (ours, theirs):
        model.load_state_dict(dict(adapter_values(model)), strict=False)
        layer = model.model.layers[0].mlp.fc1
        layer.base_layer.bias.data.fill_(0.5)
        torch.manual_seed(0)
        outputs.append(layer(inputs))
    torch.testing.assert_close(*outputs)


def test_a_new_dora_adapter_changes_nothing_in_bf16():
    engine = engine_on_one_rank(tiny_model("llama"), "lora.rank=4", DORA, "train.precision=bf16")
    inputs = torch.randn(5, 48).bfloat16()
    with engine.computing():
        for layer in (own.mlp.up_proj for own in engine.model.model.layers):
            assert torch.equal(layer(inputs), layer.base_layer(inputs))


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        long("qwen3", f"{ALL_THREE} optimizer=muon parallel.dp=2 parallel.shard=true"),
        long("gpt2", f"lora.rank=4 {DORA} lora.targets=c_attn lora.modules_to_save=wte lora.train_tokens=true"),
    ],
)
def test_a_run_starts_at_the_base_and_exports_resumes_and_continues(tmp_path, family, overrides):
    base = save_tiny(tmp_path / "base", family)
    settings = [f"model.name_or_path={base} checkpoint.every=1", SETTINGS, overrides]
    train(out := tmp_path / "out", *settings)
    first, last = (line["eval_loss"] for line in metrics(out)[1])
    adapted = peft.PeftModel.from_pretrained(stock_model(base), out / "adapter")
    expected = [held_out_loss(model, base) for model in (stock_model(base), adapted, stock_model(out / "model"))]
    assert [first, last, last] == pytest.approx(expected, rel=1e-5)
    assert last != pytest.approx(first, rel=1e-3)
    straight = exported(out / "model")

    api.export([f"export.run={out}", f"output_dir={tmp_path / 'again'}"])
    torch.testing.assert_close(exported(tmp_path / "again"), straight, rtol=0, atol=0)
    for number, source in enumerate([f"export.run={out}", f"model.name_or_path={out}/adapter {SETTINGS}"]):
        assert evaluate(tmp_path / str(number), source).eval_loss == pytest.approx(last, rel=1e-5)

    for folder in ("model", "adapter", "checkpoints/step-00000002"):
        shutil.rmtree(out / folder)
    rslora = f"lora.use_rslora={RSLORA not in overrides}"
    with pytest.raises(UserError, match=r"(?s)lora.use_rslora \(was.*lora.use_dora \(was.*lora.modules_to_save \(was"):
        train(out, *settings, rslora, "lora.use_dora=false lora.modules_to_save=[]")
    train(out, *settings)
    torch.testing.assert_close(exported(out / "model"), straight, rtol=0, atol=0)


@pytest.mark.long
def test_dpo_with_dora_over_nf4_starts_at_the_reference_of_plain_lora(tmp_path, qwen):
    """The second run finds the first one's reference in the cache, so its magnitudes must be NF4's own norms."""
    path = write_lines(tmp_path / "d.jsonl", [{"prompt": "Q", "chosen": " a", "rejected": " bb"}])
    settings = f"model.name_or_path={qwen} dataset=preference objective=dpo dataset.path={path} model.quantize=nf4"
    for name, variant in (("lora", ""), ("dora", DORA)):
        train(tmp_path / name, settings, "lora.rank=4 lora.merge=false", variant)
        [step] = metrics(tmp_path / name)[0]
        assert (step["loss"], step["reward_chosen"]) == pytest.approx((math.log(2), 0), abs=1e-6)


@pytest.mark.long
def test_a_reward_model_with_dora_scores_alike_merged_and_in_peft(tmp_path, qwen):
    path = write_lines(tmp_path / "d.jsonl", [{"prompt": "Q", "chosen": " a", "rejected": " bb"}])
    settings = f"model.name_or_path={qwen} dataset=preference objective=reward dataset.path={path} optimizer.lr=1e-2"
    train(out := tmp_path / "out", settings, f"lora.rank=4 {DORA} lora.modules_to_save=[score,norm] train.epochs=2")
    saved = json.loads((out / "adapter" / "adapter_config.json").read_text())
    assert saved["modules_to_save"] == ["model.norm", "score"]
    base = AutoModelForSequenceClassification.from_pretrained(qwen, num_labels=1)
    adapted = peft.PeftModel.from_pretrained(base, out / "adapter")
    ids = torch.tensor([[5, 40, 41, 42]])
    torch.testing.assert_close(adapted(input_ids=ids).logits, stock_model(out / "model")(input_ids=ids).logits)


def shape(base, overrides):
    spec = resolved(f"model.name_or_path={base}", "lora.rank=4", *overrides.split()).model
    return model_shape(ModelDescription(spec.base), spec, NewTokens())


def test_all_linear_may_stand_beside_other_names(qwen):
    usual = shape(qwen, "").adapter_layout.layers
    assert len(usual) == 14
    assert list(shape(qwen, "lora.targets=[lm_head,all-linear]").adapter_layout.layers) == [*usual, "lm_head"]


def test_dora_takes_no_fused_route_and_is_served_merged(qwen):
    model = shape(qwen, DORA)
    assert "adapter" not in {part for part, *_ in swappable(model)}
    assert "does not load a DoRA adapter" in serving_advice(model)


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("moe"), "qwen3_moe")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (f"{DORA} lora.experts=true", "no DoRA for fused experts.*lora.experts=false"),
        (f"{DORA} lora.targets=[q_proj,lm_head]", "DoRA cannot go on lm_head.*lora.modules_to_save"),
        (f"{DORA} lora.targets=embed_tokens", "DoRA cannot go on model.embed_tokens"),
        ("lora.modules_to_save=head", "no module head with weights. It has .*lm_head"),
        ("lora.modules_to_save=layers", "model.layers only lists modules"),
        ("lora.modules_to_save=self_attn lora.targets=q_proj", "all that lora.targets means by q_proj"),
        ("lora.modules_to_save=mlp lora.experts=true", "experts and all. Add lora.experts=false"),
    ],
)
def test_a_combination_that_cannot_work_is_refused_without_weights(moe, overrides, message):
    with pytest.raises(UserError, match=message):
        shape(moe, overrides)
