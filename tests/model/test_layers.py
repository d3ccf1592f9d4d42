"""Compiled layers, and what a checkpointed layer recomputes."""

from unittest import mock

import pytest
import torch
from torch._dynamo.backends.debugging import aot_eager

from app.batching.sampler import epoch_steps
from app.config.batches import BatchSettings
from app.model.mixers.attention.shared_keys import PlannedKernels
from app.training.checks import check_start
from tests.helpers import ORDERS, engine_on_one_rank, load, tiny_model, whole_step
from tests.training.cases import KEEPS_ATTENTION, RECOMPUTED, Bench, assert_matches_stock

COMPILED, LORA = "train.compile=true", "lora.rank=4"


def engine_of(family, *overrides, **changes):
    return engine_on_one_rank(tiny_model(family, **changes), *overrides)


@pytest.mark.parametrize(
    ("family", "overrides", "kinds"),
    [
        ("qwen3", [], 1),
        ("qwen3", ["train.precision=bf16", RECOMPUTED, KEEPS_ATTENTION], 1),
        ("qwen3", [LORA, "train.recompute_layers=2"], 1),
        pytest.param("llama", [LORA, "model.quantize=nf4", RECOMPUTED], 1, marks=pytest.mark.long),
        ("qwen3_moe", [RECOMPUTED, "train.precision=bf16"], 1),
        pytest.param("qwen3_moe", [LORA, "lora.experts=true", "train.precision=bf16"], 1, marks=pytest.mark.long),
        pytest.param("gpt_oss", ["train.precision=bf16"], 2, marks=pytest.mark.long),
        pytest.param("qwen3_5", [RECOMPUTED], 2, marks=pytest.mark.long),
    ],
)
@pytest.mark.long
def test_each_kind_of_layer_is_one_graph_for_any_length_and_the_proof_compiles_it(family, overrides, kinds):
    graphs, compile = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return aot_eager(graph, inputs)

    torch.compiler.reset()
    data, deeper = load(ORDERS, max_records=9), {"num_hidden_layers": 3} if kinds == 1 else {}
    with mock.patch.object(
        torch, "compile", lambda f, **options: compile(f, backend=backend, fullgraph=True, **options)
    ):
        engine = engine_of(family, COMPILED, *overrides, **deeper)
        check_start(engine, data)
        with torch.compiler.set_stance("fail_on_recompile"):
            for work in engine.prefetched(epoch_steps(data.train, BatchSettings(records=3), 1)):
                found = engine.backward(work)
    assert len(graphs) == kinds and engine.execution.compile and not engine.execution.problems
    assert ("expert_load" in found) == (family in ("qwen3_moe", "gpt_oss"))


CASES = {
    "dense": ("qwen3", "related", [COMPILED, RECOMPUTED, KEEPS_ATTENTION]),
    "adapter": ("llama", "related", [COMPILED, LORA]),
    "experts": ("qwen3_moe", "mixed", [COMPILED]),
    "hybrid": ("qwen3_5", "related", [COMPILED, RECOMPUTED]),
}


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("compiled"), "fp32", "cpu", CASES)


@pytest.mark.long
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("layout", ["one", "cp2-fsdp"])
def test_layers_that_inductor_compiles_give_the_stock_gradient(bench, layout, case):
    assert_matches_stock(bench, case, bench.results(layout, case))


@pytest.mark.parametrize(
    ("overrides", "mlps", "attentions"),
    [
        ([], 3, 3),
        ([RECOMPUTED], 6, 6),
        ([RECOMPUTED, KEEPS_ATTENTION], 6, 3),
        (["train.recompute_layers=1"], 4, 4),
        (["train.recompute_layers=2", KEEPS_ATTENTION], 5, 3),
    ],
)
def test_only_what_is_asked_for_is_recomputed(overrides, mlps, attentions):
    data, engine, calls = load(ORDERS, max_records=2), engine_of("qwen3", *overrides, num_hidden_layers=3), []
    for layer in engine.model.model.layers:
        layer.mlp.register_forward_pre_hook(lambda *_: calls.append("mlp"))
    with mock.patch.object(PlannedKernels, "forward", autospec=True, side_effect=PlannedKernels.forward) as attention:
        whole_step(engine, data.train, BatchSettings())
    assert (len(calls), attention.call_count) == (mlps, attentions)


def test_dropout_is_the_same_whatever_is_recomputed():
    """Attention draws its seed even where its output was kept, or the adapter's dropout after it would differ."""
    data, gradients = load(ORDERS, max_records=2), []
    for overrides in ([], [RECOMPUTED, KEEPS_ATTENTION]):
        engine = engine_of("qwen3", LORA, "lora.dropout=0.3", *overrides, attention_dropout=0.3)
        torch.manual_seed(0)
        whole_step(engine, data.train, BatchSettings())
        gradients.append([p.grad for p in engine.model.parameters() if p.requires_grad])
    torch.testing.assert_close(*gradients)
