"""The same cases in bf16, against the stock model in fp32. `make gpu-check` runs the CUDA ones."""

import functools

import pytest
import torch

from tests.training.cases import CASES, Bench

# bf16 keeps 8 bits, so each rounding is worth up to 0.4%. A wrong mask or scale is worth tens of percent.
LOSS_TOLERANCE, GRADIENT_TOLERANCE = 0.005, 0.05
NAMES = ["qwen3-thd", "llama-packed", "qwen3-bshd", "mistral-thd", "gemma2-thd", "lonely-thd"]
NAMES += ["shared-qwen3", "shared-mistral", "shared-packed", "shared-recomputed", "lora-tokens"]
NAMES += ["prefix-thd", "semi-packed", "hybrid-delta", "hybrid-mamba", "sinks", "latent", "wide-heads"]
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    own = {"sinks": ("gpt_oss", "related", []), "latent": ("deepseek_v3", "related", [])}
    own["wide-heads"] = ("llama/wide", "related", [])
    cases = {name: (CASES | own)[name] for name in NAMES}
    return functools.cache(lambda device: Bench(tmp_path_factory.mktemp(device), "bf16", device, cases))


@pytest.mark.parametrize("case", NAMES)
@pytest.mark.parametrize(
    ("device", "layout"),
    [
        ("cpu", "dp2"),
        pytest.param("cpu", "cp2-fsdp", marks=pytest.mark.long),
        *(pytest.param("cuda", layout, marks=NEEDS_GPU) for layout in ("one", "cp2")),
    ],
)
def test_loss_and_raw_gradients_are_close_to_fp32s(bench, device, layout, case):
    results = bench(device).results(layout, case)
    expected_loss, expected, _ = bench(device).reference(case, adapted=tuple(results[0][-1]))
    for loss, eval_loss, _, gradients in results:
        assert (loss, eval_loss) == pytest.approx((expected_loss, expected_loss), rel=LOSS_TOLERANCE)
        found, wanted = (torch.cat([each[name].flatten() for name in expected]) for each in (gradients, expected))
        assert found.dtype is torch.float32 and (found - wanted).norm() / wanted.norm() < GRADIENT_TOLERANCE
