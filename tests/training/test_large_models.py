"""Expert parallelism, adapters on experts, NF4, freezing, offloading and tiling, against the stock model."""

import pytest

from tests.training.cases import DPO, RECOMPUTED, Bench, assert_close_in_bf16, assert_matches_stock

EXPERTS, NF4 = ["lora.rank=4", "lora.experts=true"], ["lora.rank=4", "model.quantize=nf4"]
LEAN = ["train.offload_activations=true", "train.tile_mlp=true"]
MOE = {}
for family in ("qwen3_moe", "qwen3_5_moe", "gpt_oss", "deepseek_v3"):
    MOE[family] = (family, "related", [])
    MOE[f"{family}-adapted"] = (family, "related", EXPERTS)
MOE |= {
    "recomputed": ("deepseek_v3", "mixed", [RECOMPUTED]),
    "no-gate": ("nemotron_h", "mixed", LEAN),
    # A rank has only padding, so that some experts get no token.
    "lonely": ("gpt_oss", "lonely", ["collator=bshd"]),
    "frozen-experts": ("qwen3_moe", "mixed", ["lora.rank=4", RECOMPUTED, "collator=packed"]),
    "dpo": ("qwen3_moe", "pairs", [*DPO, *EXPERTS, "collator=bshd"]),
    "nf4-experts": ("qwen3_moe", "mixed", [*NF4, "lora.experts=true", *LEAN]),
    "nf4-biases": ("gpt_oss", "related", [*NF4, "lora.experts=true"]),
}
DENSE = {
    "nf4": ("qwen3", "related", NF4),
    "nf4-tokens": ("qwen2", "mixed", [*NF4, "lora.train_tokens=true", "collator=bshd"]),
    "nf4-hybrid": ("qwen3_5", "related", [*NF4, *LEAN]),
    "nf4-dpo": ("llama", "pairs", [*DPO, *NF4]),
    "frozen": ("qwen3", "related", ["model.freeze=[embed_tokens,layers.0,mlp]"]),
    "lean": ("gemma2", "mixed", LEAN),
    "lean-bshd": ("llama", "mixed", [*LEAN, "collator=bshd"]),
}
LAYOUTS = {"one": MOE | DENSE, "ep2": MOE, "cp2-fsdp": MOE | DENSE, "dp2": DENSE, "ep4": MOE, "ep2-of-4": MOE}
LAYOUTS["ep2-hsdp"] = {name: MOE[name] for name in ("gpt_oss", "nf4-experts")}


@pytest.fixture(scope="module")
def benches(tmp_path_factory):
    made = {}

    def of(layout, precision="fp32"):
        if (layout, precision) not in made:
            made[layout, precision] = Bench(tmp_path_factory.mktemp(layout), precision, "cpu", LAYOUTS[layout])
        return made[layout, precision]

    return of


@pytest.mark.parametrize(
    ("layout", "case"),
    [
        pytest.param(layout, case, marks=[] if layout == "one" else pytest.mark.long)
        for layout, cases in LAYOUTS.items()
        for case in cases
    ],
)
@pytest.mark.quick_every(8)
def test_loss_and_raw_gradients_match_the_stock_model(benches, layout, case):
    bench = benches(layout)
    assert_matches_stock(bench, case, bench.results(layout, case))


@pytest.mark.long
@pytest.mark.parametrize(("layout", "case"), [(layout, case) for layout in ("one", "ep2") for case in LAYOUTS[layout]])
def test_in_bf16_the_loss_and_each_gradient_are_close_to_fp32s(benches, layout, case):
    """The routing is pinned, since rounding would send some tokens to other experts."""
    bench = benches(layout, "bf16")
    assert_close_in_bf16(bench, case, bench.results(layout, case), loss_tolerance=0.03)
