"""Which modules have a fast route, and which routes a run may take. The meta device stands for a GPU."""

from unittest import mock

import pytest
import torch

from app.config.resolved import resolve
from app.config.topology import Hardware
from app.messages import UserError
from app.model.kernels import candidates
from app.model.kernels.stage import files_with_rope, swappable
from app.model.kernels.switch import active
from app.training.checks import check_start
from app.training.job import Setup
from tests.helpers import ORDERS, configure, engine_on_one_rank, load, tiny_model


@pytest.mark.parametrize(
    ("family", "offsets", "activations", "has_rope"),
    [
        ("qwen3", {0}, {"swiglu"}, True),
        ("gemma2", {1}, {"geglu"}, True),
        ("qwen3_5", {1}, {"swiglu"}, True),
        ("cohere", set(), {"swiglu"}, False),  # it has LayerNorms, and its RoPE pairs neighbouring values
        ("gpt_oss", {0}, set(), False),
        ("gpt2", set(), set(), False),
    ],
)
def test_modules_are_recognised_by_what_they_compute(family, offsets, activations, has_rope):
    model = tiny_model(family)
    found = [attributes for *_, attributes in swappable(model)]
    assert {own["weight_offset"] for own in found if "weight_offset" in own} == offsets
    assert {own["gated_activation"] for own in found if "gated_activation" in own} == activations
    assert bool(files_with_rope(model)) == has_rope


@pytest.mark.parametrize(
    ("family", "changes"), [("qwen3", {"hidden_act": "gelu"}), ("falcon_h1", {"mlp_multipliers": [2.0, 1.0]})]
)
def test_an_mlp_with_another_formula_is_left_alone(family, changes):
    assert "activation" not in {part for part, *_ in swappable(tiny_model(family, **changes))}


def on_a_gpu(overrides="", capability=(9, 0), missing=(), family="qwen3"):
    config = resolve(configure(*overrides.split()), Hardware(bf16=capability >= (8, 0)))
    with (
        mock.patch.object(candidates, "_PLANNED_FOR", capability),
        mock.patch.object(candidates, "is_installed", lambda name: name not in missing),
        mock.patch.object(candidates, "flash_obstacle", lambda name: "it is missing" if name in missing else None),
        mock.patch.object(candidates, "caches_cudnn_plans", lambda: "cudnn" not in missing),
    ):
        own = Setup.of(config).route_candidates(tiny_model(family), torch.device("meta"))
        return own.routes, list(own.slow_notes())


@pytest.mark.parametrize(
    ("capability", "missing", "expected"),
    [
        ((9, 0), (), "flash3 flash4 cudnn flash2 sdpa"),
        ((9, 0), ("FA3", "FA4", "cudnn"), "flash2 sdpa"),
        ((10, 0), (), "flash4 cudnn flash2 sdpa"),
        ((8, 0), (), "flash2 sdpa"),
        ((12, 0), (), "flash2 sdpa"),
    ],
)
def test_each_card_gets_the_best_attention_that_it_has(capability, missing, expected):
    routes, notes = on_a_gpu(capability=capability, missing=missing)
    assert routes["attention"] == expected.split() and not notes


def test_a_card_without_bf16_and_missing_packages_are_named_as_the_cause():
    routes, [note] = on_a_gpu(capability=(7, 5))
    assert routes["attention"] == ["sdpa"] and "older than Ampere, and has no bf16" in note
    routes, notes = on_a_gpu(missing=("liger_kernel", "fla"), family="qwen3_5")
    assert (routes["norm"], routes["head"], routes["scan"]) == (["stock"], ["triton", "torch"], ["stock", "torch"])
    assert "spanloom[hybrid]" in notes[0] and "liger-kernel is not installed" in notes[1]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("routes.attention=flash3", "routes.attention=flash3 cannot be used, since it needs a Hopper GPU"),
        ("routes.attention=flash2 train.precision=fp32", "since the run is in fp32. Add routes.attention=null"),
        ("routes.attention=flash2 collator=bshd", "no use for it"),
        ("routes.experts=grouped", "no use for it"),
        ("routes.linear=fused parallel.dp=2 parallel.shard=true", "FSDP"),
        ("routes.attention=flash", "must be one of: flex, flash3"),
        ("routes.head=triton model.head=stock", "Add routes.head=null"),
        ("train.recompute_layers=2 train.activation_checkpointing=false", "Add train.recompute_layers=null"),
    ],
)
def test_a_route_that_cannot_run_is_refused_with_its_reason(overrides, message):
    with pytest.raises(UserError, match=message):
        on_a_gpu(overrides, capability=(8, 6))


def test_without_kernels_no_module_is_touched_and_a_given_route_still_holds():
    engine = engine_on_one_rank(tiny_model("qwen3"), "train.kernels=false", "lora.rank=4")
    swapped = [name for name, module in engine.model.named_modules() if "forward" in vars(module)]
    assert swapped == ["model.layers.0", "model.layers.1"], "only the layers are wrapped, for checkpointing"
    assert not engine.loss_model.options.chunked_head and not engine.execution.compile
    assert set(engine.execution.routes.values()) == {"stock", "sdpa", "torch"}
    routes, _ = on_a_gpu("train.kernels=false routes.norm=liger")
    assert (routes["norm"], routes["rope"]) == (["liger"], ["stock"])


def test_the_models_own_pass_runs_on_the_plain_routes_only():
    data, engine, seen = load(ORDERS, max_records=4), engine_on_one_rank(tiny_model("qwen3_moe")), set()
    engine.model.register_forward_pre_hook(lambda *_: seen.add(active()))  # Spanloom's pass calls only the backbone
    check_start(engine, data)
    assert seen == {type(engine.routes)()} and engine.routes.experts == "grouped"
