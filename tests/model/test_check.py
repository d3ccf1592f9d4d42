"""Models that Spanloom's forward pass would get wrong are refused, and the workaround that is named works."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from app.config import ModelConfig
from app.config.batches import BatchSettings
from app.config.execution import Routes
from app.messages import UserError
from app.model.forward import ModelWithLoss
from app.model.kernels.switch import Example, active
from app.model.mixers.attention import function
from app.model.proofs.attention import prove_attention
from app.model.proofs.comparison import Disagreement
from app.model.support import require_embeddings
from app.model.weights.loading import load_config, load_model, load_tokenizer
from app.planning.fitting import check_model
from app.training.checks import check_start
from app.training.job import Setup
from tests.gpu_stand_ins import cuda_attention
from tests.helpers import (
    HYBRID,
    ORDERS,
    VOCAB,
    engine_on_one_rank,
    load,
    pairs,
    reference_loss,
    resolved,
    tiny_config,
    tiny_model,
    whole_step,
)

SMALL = {"vocab_size": VOCAB, "hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3}
EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}


def check_config(config, model_config, longest):
    setup = Setup.of(config)
    setup.model.config, setup.model.commit = model_config, None
    check_model(setup, longest)


def assert_trains_as_stock(build, *overrides, tolerance=1e-5):
    data, model, stock = load(ORDERS, max_records=4), build().eval(), build().eval()
    overrides = ("collator=thd", "model.head=chunked", *overrides)
    check_config(resolved(*overrides), model.config, data.longest)
    engine = engine_on_one_rank(model, *overrides, pad_id=data.pad_id)
    check_start(engine, data)
    model.eval()
    loss = whole_step(engine, data.train, BatchSettings())["loss"]
    expected = reference_loss(stock, pairs(data.train))
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=tolerance)
    found, wanted = (torch.cat([p.grad.flatten() for p in each.parameters()]) for each in (model, stock))
    assert (found - wanted).norm() / wanted.norm() < tolerance


def plain(family, **settings):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SMALL, **settings))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("granite", {"logits_scaling": 4.0, "attention_multiplier": 0.1}),
        ("cohere", {"logit_scale": 0.5}),
        ("phi", {}),
        ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 1, "sliding_window": 6}),
    ],
)
def test_logit_scales_a_bias_and_sinks_are_followed(family, settings):
    assert_trains_as_stock(lambda: tiny_model(family, **settings))


@pytest.mark.parametrize("collator", ["thd", "bshd"])
def test_bf16_compute_keeps_fp32_gradients_close_to_fp32s(collator):
    """bf16 has 8 bits of precision, so each rounding is worth up to 0.4%."""
    assert_trains_as_stock(lambda: tiny_model("qwen3"), "train.precision=bf16", f"collator={collator}", tolerance=0.04)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: plain("bloom"), "custom attention functions"),
        (lambda: plain("mamba"), "Mamba 1"),
        (lambda: tiny_model("doge"), "`attention_mask`, which Spanloom does not follow"),
    ],
)
@pytest.mark.quick_every(3)
def test_a_model_that_would_mix_documents_is_refused_and_trains_under_bshd(build, cause):
    with pytest.raises(UserError, match=f"({cause}).*collator=bshd parallel.cp=1"):
        assert_trains_as_stock(build)
    assert_trains_as_stock(build, "collator=bshd")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_leak_that_the_config_hides_is_found(monkeypatch, precision):
    monkeypatch.setattr("app.model.mixers.hooks.current", lambda: None)
    with pytest.raises(UserError, match="start-up check failed.*collator=bshd"):
        assert_trains_as_stock(lambda: tiny_model("lfm2", **HYBRID), f"train.precision={precision}")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_unknown_change_to_the_logits_is_found_and_the_stock_head_trains_it(precision):
    """It is well within what bf16's rounding allows."""

    def build():
        model = tiny_model("llama")
        model.lm_head.register_forward_hook(lambda _, __, logits: logits * 1.02)
        return model

    with pytest.raises(UserError, match="model.head=stock"):
        assert_trains_as_stock(build, f"train.precision={precision}")
    assert_trains_as_stock(build, "model.head=stock")
    assert_trains_as_stock(build, "model.head=null")


@pytest.mark.parametrize("collator", ["thd", "bshd"])
def test_a_model_that_is_not_causal_is_refused(collator):
    with pytest.raises(UserError, match="not causal: with is_causal=false"):
        assert_trains_as_stock(lambda: tiny_model("llama", is_causal=False), f"collator={collator}")
    with pytest.raises(UserError, match="depends on the tokens after it"):
        assert_trains_as_stock(lambda: plain("bert", initializer_range=0.2), f"collator={collator}", "model.head=stock")


def test_what_a_hybrid_or_llama_4_cannot_do_is_refused():
    with pytest.raises(UserError, match="cannot read a span bidirectionally"):
        check_config(resolved("objective=prefix_lm"), tiny_model("qwen3_5").config, longest=9)
    llama4 = tiny_model("llama4", attention_chunk_size=64).config
    with pytest.raises(UserError, match="chunks of 64 tokens.*collator=bshd"):
        check_config(resolved(), llama4, longest=65)
    with pytest.raises(UserError, match="padding_side=right"):
        check_config(resolved("collator=bshd", "collator.padding_side=left"), llama4, longest=9)


def test_a_head_of_another_build_is_refused_and_the_stock_head_trains_it():
    def build():
        return plain("electra", is_decoder=True, embedding_size=16, hidden_dropout_prob=0.0)

    with pytest.raises(UserError, match="model.head=stock"):
        assert_trains_as_stock(build, "collator=bshd")
    assert_trains_as_stock(build, "collator=bshd", "model.head=stock")


def test_a_window_longer_than_the_probe_is_never_ignored():
    """Some transformers versions pass this model's window on, and some do not."""
    window = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 2, **EXPERTS}
    try:
        assert_trains_as_stock(lambda: tiny_model("qwen2_moe", **window))
    except UserError as error:
        assert "window of 40 tokens" in str(error)
    assert_trains_as_stock(lambda: tiny_model("qwen2_moe", **window), "collator=bshd")


def test_limits_that_the_config_shows():
    dynamic = tiny_config("llama", max_position_embeddings=64, rope_parameters={"rope_type": "dynamic", "factor": 2.0})
    check_config(resolved(), dynamic, longest=64)
    with pytest.raises(UserError, match="dynamic RoPE.*dataset.max_length=64"):
        check_config(resolved(), dynamic, longest=65)
    with pytest.raises(UserError, match="only 512 embeddings"):
        require_embeddings(dynamic, largest_id=VOCAB)
    with pytest.raises(UserError, match="dataset.max_length=1024"):
        check_config(resolved(), AutoConfig.for_model("gpt2"), longest=2000)


def test_a_folder_with_only_a_config_needs_random_init_and_a_tokenizer(tmp_path):
    tiny_config("qwen3").save_pretrained(tmp_path)
    settings = ModelConfig(str(tmp_path))
    with pytest.raises(UserError, match="model.random_init=true"):
        load_model(settings, load_config(settings))
    with pytest.raises(UserError, match="model.tokenizer="):
        load_tokenizer(settings)
    settings = ModelConfig(str(tmp_path), random_init=True, config={"num_hidden_layers": 3, "hidden_size": 24})
    model = load_model(settings, load_config(settings))
    assert (len(model.model.layers), model.lm_head.in_features, model.dtype) == (3, 24, torch.float32)
    with pytest.raises(UserError, match="model.config.hiden_size"):
        load_config(ModelConfig(str(tmp_path), config={"hiden_size": 24}))


def test_weights_that_do_not_fit_the_config_are_not_silently_random(qwen):
    settings = ModelConfig(str(qwen), config={"intermediate_size": 32})
    with pytest.raises(UserError, match="no weights of the right shape"):
        load_model(settings, load_config(settings))


def test_remote_code_needs_consent(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    with pytest.raises(UserError, match="model.trust_remote_code=true"):
        load_config(ModelConfig(str(tmp_path)))


def check(model, *overrides):
    data, engine = load(ORDERS, max_records=4), engine_on_one_rank(model, *overrides)
    check_start(engine, data)
    return engine.execution


def test_experts_that_are_zeroed_are_found(monkeypatch):
    monkeypatch.setattr("app.model.experts.function.grouped_mm", lambda rows, matrices, _: 0 * rows @ matrices.sum(0))
    [problem] = check(tiny_model("qwen3_moe")).problems
    assert problem.endswith("its output is off by 100.0%. Using routes.experts=loop.")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("change", [lambda window: None, lambda window: window + 1])
@pytest.mark.quick_every(3)
def test_a_window_that_is_ignored_or_off_by_one_is_found(monkeypatch, precision, change):
    """It is longer than the documents that the whole model is checked on."""
    right = function.AttentionOptions
    monkeypatch.setattr(function, "AttentionOptions", lambda scale, window, *rest: right(scale, change(window), *rest))
    with pytest.raises(UserError, match="routes.attention=sdpa failed its start-up proof: its output is off"):
        check(tiny_model("mistral", sliding_window=32), "collator=thd", f"train.precision={precision}")


def test_routes_that_are_wrong_only_in_the_real_model_give_way_together():
    """One layer's norm is skipped under a fast route, which no proof of a part or of a copied layer can see."""
    model = tiny_model("qwen3")
    skip = model.model.layers[1].input_layernorm
    skip.register_forward_hook(
        lambda own, args, output: args[0] if own is skip and active().linear != "stock" else output
    )
    execution = check(model)
    [problem] = execution.problems
    assert "in the whole model, its losses differ" in problem and problem.endswith("Using the plain routes.")
    assert (execution.routes["linear"], execution.routes["attention"]) == ("stock", "sdpa")


@pytest.mark.parametrize(
    ("family", "precision", "tokens", "error", "passes"),
    [
        ("qwen3_moe", "bf16", 3, 1.0, True),
        ("qwen3_moe", "bf16", 14, 1.0, False),
        ("qwen3_moe", "bf16", 1, torch.nan, False),
        ("qwen3_moe", "fp32", 1, 1.0, False),
        ("qwen3", "bf16", 3, 1.0, False),
    ],
)
@pytest.mark.quick_every(4)
def test_only_an_moe_in_bf16_may_differ_at_a_few_tokens(monkeypatch, family, precision, tokens, error, passes):
    """The fast routes change some of about 70 losses, as they do when rounding sends a token to other experts."""
    right = ModelWithLoss.checked_values

    def changed(self, batch):
        losses = right(self, batch).clone()
        if active().norm != "stock":
            losses[:tokens] += error
        return losses

    monkeypatch.setattr(ModelWithLoss, "checked_values", changed)
    problems = check(tiny_model(family), f"train.precision={precision}").problems
    assert ["in the whole model, its losses differ" in problem for problem in problems] == ([] if passes else [True])


@pytest.mark.parametrize("softcap", [None, 50.0])
@pytest.mark.parametrize("route", ["sdpa", "flash2"])
@pytest.mark.quick_every(3)
def test_attention_in_bf16_passes_its_proof_at_a_real_head_size_unless_it_leaves_out_a_soft_cap(route, softcap):
    """As on a GPU, attention itself computes in bf16 here. Only the plain route has a soft cap on a CPU."""
    inputs = tuple(torch.empty(1, heads, 1, 256, dtype=torch.bfloat16) for heads in (4, 2, 2))
    scoring = {"scaling": None, "sliding_window": None, "softcap": softcap, "s_aux": None}

    def attention(*args, **kwargs):
        return function.planned_attention(*args, **kwargs | ({"softcap": None} if route == "flash2" else {}))

    outcome = pytest.raises(Disagreement, match="output") if softcap and route == "flash2" else nullcontext()
    with cuda_attention(), mock.patch.object(function, "attention_dtype", lambda *_: torch.bfloat16), outcome:
        prove_attention(Example(attention, inputs, scoring), Routes(attention=route), longest=100, spans=False)
