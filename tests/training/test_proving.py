"""Every route, right and with a fault, through the start-up proofs and a whole step on real ranks."""

import os
import re
from unittest import mock

import pytest

from app.config.execution import PLAIN, ROUTES
from tests.training.cases import RECOMPUTED, Bench, assert_close_in_bf16, assert_matches_stock
from tests.training.kernel_rank import with_fault

pytest.importorskip("liger_kernel")

BF16, LORA = "train.precision=bf16", "lora.rank=4"
# For each route: a case that takes it, and the setting that replaces it once it has a fault.
REPLACED = {
    "linear=onednn": (("qwen3", "lonely", []), "routes.linear=fused"),
    "linear=fused": (("qwen3", "lonely", []), "routes.linear=stock"),
    "adapter=fused": (("llama", "lonely", [LORA]), "routes.adapter=stock"),
    "norm=liger": (("qwen3", "lonely", []), "routes.norm=fused"),
    "norm=fused": (("gemma2", "lonely", []), "routes.norm=stock"),
    "activation=liger": (("qwen3", "lonely", []), "routes.activation=stock"),
    "rope=liger": (("qwen3", "lonely", []), "routes.rope=fused"),
    "rope=fused": (("qwen3", "lonely", []), "routes.rope=stock"),
    "attention=flash3 attention=flash4": (("mistral", "related", []), "routes.attention=flash4"),
    "attention=flash4 attention=cudnn": (("qwen3", "mixed", []), "routes.attention=cudnn"),
    "attention=cudnn attention=flash2": (("qwen3", "related", []), "routes.attention=flash2"),
    "attention=flash2": (("qwen3", "related", []), "routes.attention=cpu_flash"),
    "attention=cpu_blocked": (("qwen3", "lonely", [BF16]), "routes.attention=cpu_flash"),
    "attention=cpu_flash": (("qwen3", "related", []), "routes.attention=sdpa"),
    "scan=fla": (("qwen3_5", "lonely", []), "routes.scan=torch"),
    "experts=grouped": (("qwen3_moe", "lonely", [LORA, "lora.experts=true"]), "routes.experts=loop"),
    "head=triton": (("qwen3", "lonely", []), "routes.head=torch"),
    "head=torch": (("qwen3", "lonely", []), "model.head=stock"),
    "optimizer=triton": (("qwen3", "lonely", []), "routes.optimizer=fused"),
    "optimizer=fused": (("qwen3", "lonely", []), "routes.optimizer=torch"),
    "optimizer=compiled": (("qwen3", "lonely", ["optimizer=adamw8bit"]), "routes.optimizer=torch"),
}
FAULTS = ["halves", "crashes"]
FAULTY = {f"{routes}/{fault}": case for routes, (case, _) in REPLACED.items() for fault in FAULTS}
# Each is set by the user, or has nothing plainer. With it come the words of the refusal.
REFUSED = {
    "norm=liger/halves/given": (["routes.norm=liger"], "routes.norm=liger failed.*not replaced. Add routes.norm=null"),
    "head=torch/halves/given": (["model.head=chunked"], "routes.head=torch failed.*Add model.head=stock"),
    "attention=cpu_flash/crashes/all-given": (["train.kernels=true"], "RuntimeError: injected.*train.kernels=null"),
    "attention=flex/none/no-backward-on-a-cpu": (["routes.attention=flex"], "routes.attention=flex failed.*raised"),
    "attention=sdpa/halves/thd": (["train.kernels=false", "collator=thd"], "off by 50.0%.*Add collator=bshd"),
    "compile/halves/given": (["train.compile=true"], "train.compile=true failed.*Add train.compile=false"),
    "checkpoint/halves/given": ([RECOMPUTED], "^train.activation_checkpointing=true failed.*off by 50.0%.*=false"),
}
FAULTY |= {name: ("qwen3", "related", overrides) for name, (overrides, _) in REFUSED.items()}
FAULTY["attention=sdpa/halves/open"] = ("qwen3", "related", ["train.kernels=false"])
FAULTY["experts=loop/halves"] = ("qwen3_moe", "lonely", [LORA, "lora.experts=true", "train.kernels=false"])

FAULTY["model/crashes"] = ("qwen3", "related", [])

TRITON = "norm=liger activation=liger rope=liger head=triton optimizer=triton"
RIGHT = {
    f"{TRITON}/none/qwen3": ("qwen3", "lonely", [RECOMPUTED, "train.recompute_attention=false"]),
    f"{TRITON}/none/gemma2": ("gemma2", "pair", ["dataset=preference", "objective=dpo", "collator=bshd"]),
    "rope=liger/none/partial": ("qwen3_5", "lonely", []),
    "head=triton/none/weighted": ("qwen3", "weighted", []),
    "attention=flash2/none/sinks": ("gpt_oss", "related", []),
    "attention=flash2/none/latent": ("deepseek_v3", "related", []),
    "attention=flash2/none/spans": ("qwen3", "related", ["objective=prefix_lm"]),
    "attention=cudnn/none": ("llama", "mixed", []),
    "linear=onednn/none": ("qwen2", "mixed", []),
    "scan=fla/none": ("nemotron_h", "lonely", []),
}
TWO_RANKS = [f"{routes}/crashes" for routes in ("attention=cpu_flash", "experts=grouped", "head=torch")]
TWO_RANKS += ["norm=liger/halves", "optimizer=fused/halves"]
OTHERS_ON_TWO_RANKS = ["norm=liger/halves/given", "model/crashes"]


def is_interpreted(name):
    return bool(re.search("liger|triton", name))


def on_one_rank(names):
    """The interpreter's ranks cannot fork from the server, and take ten seconds to start."""
    return [pytest.param("one", name, marks=[pytest.mark.long] if is_interpreted(name) else []) for name in names]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Return a function from a layout and a case's name to its bench and each rank's outcome."""

    own = Bench(tmp_path_factory.mktemp("proving"), "fp32", "cpu", RIGHT | FAULTY, with_fault)

    def of(layout, name):
        with mock.patch.dict(os.environ, {"TRITON_INTERPRET": "1"} if is_interpreted(name) else {}):
            return own, own.results(layout, name)

    return of


def assert_right_step(bench, name, outcomes):
    is_bf16 = BF16 in bench.cases[name][2]
    (assert_close_in_bf16 if is_bf16 else assert_matches_stock)(bench, name, [step for step, _ in outcomes])


def test_every_fast_route_that_a_cpu_can_stand_in_for_has_a_case():
    fast = {f"{part}={route}" for part in ROUTES for route in ROUTES[part] if route != getattr(PLAIN, part)}
    assert fast - {routes.split()[0] for routes in REPLACED} == {"attention=flex", "scan=stock"}


@pytest.mark.long
@pytest.mark.parametrize("name", RIGHT)
def test_right_routes_pass_their_proofs_and_give_the_stock_gradient(results, name):
    bench, outcomes = results("one", name)
    assert not isinstance(outcomes[0], str), outcomes[0]
    routes = outcomes[0][1].routes
    assert routes.problems == []
    assert set(name.partition("/")[0].split()) <= {f"{part}={route}" for part, route in routes.used.items()}
    assert_right_step(bench, name, outcomes)


@pytest.mark.parametrize(
    ("layout", "name"),
    on_one_rank(f"{routes}/{fault}" for routes in REPLACED for fault in FAULTS)
    + [pytest.param(layout, name, marks=pytest.mark.long) for layout in ("dp2", "dp2-fsdp") for name in TWO_RANKS],
)
@pytest.mark.quick_every(7)
def test_a_faulty_route_gives_way_on_every_rank_and_the_step_is_right(results, layout, name):
    bench, outcomes = results(layout, name)
    assert not isinstance(outcomes[0], str), outcomes[0]
    routes, fault = name.split("/")
    replacement, where = REPLACED[routes][1], "" if layout == "one" else "on rank 1, "
    error = "it raised RuntimeError: injected" if fault == "crashes" else r"its [\w .]+ is off by \d+\.\d%"
    for _, saved in outcomes:
        [line] = saved.routes.problems
        assert re.fullmatch(
            rf"routes.{routes.split()[0]} failed its start-up proof: {where}{error}. Using {replacement}.", line
        )
        part, _, route = replacement.partition(".")[2].partition("=")
        assert saved.routes.used[part] == route
    assert_right_step(bench, name, outcomes)


@pytest.mark.parametrize(
    ("layout", "name"), [*on_one_rank(REFUSED), pytest.param("dp2", "norm=liger/halves/given", marks=pytest.mark.long)]
)
@pytest.mark.quick_every(3)
def test_a_route_that_was_asked_for_is_refused_and_not_replaced(results, layout, name):
    for outcome in results(layout, name)[1]:
        assert isinstance(outcome, str) and re.search(REFUSED[name][1], outcome), outcome


@pytest.mark.parametrize("layout", ["one", pytest.param("dp2", marks=pytest.mark.long)])
def test_an_error_of_the_fast_routes_in_the_whole_model_on_one_rank_is_not_blamed_on_the_collator(results, layout):
    bench, outcomes = results(layout, "model/crashes")
    for _, saved in outcomes:
        [line] = saved.routes.problems
        assert line.endswith("in the whole model, RuntimeError: injected. Using the plain routes.")
        assert saved.collator.layout == "thd" and saved.routes.used["attention"] == "sdpa"
    assert_right_step(bench, "model/crashes", outcomes)


def test_after_the_plainest_attention_comes_the_models_own(results):
    bench, outcomes = results("one", name := "attention=sdpa/halves/open")
    assert outcomes[0][1].collator.layout == "bshd" and "attention" not in outcomes[0][1].routes.used
    assert_right_step(bench, name, outcomes)


def test_experts_whose_plainest_route_is_wrong_are_refused(results):
    assert re.search("routes.experts=loop failed.*no plainer route", results("one", "experts=loop/halves")[1][0])
