"""The same cases in bf16, against the stock model in fp32. `make gpu-check` runs the CUDA ones."""

import functools

import pytest
import torch

from tests.training.cases import CASES, Bench, assert_close_in_bf16, matrix

POOLED_TOLERANCE = 0.05  # over all tensors together, beside the bound on each
NAMES = ["qwen3-thd", "llama-packed", "qwen3-bshd", "mistral-thd", "gemma2-thd", "lonely-thd"]
NAMES += ["shared-qwen3", "shared-mistral", "shared-packed", "shared-recomputed", "lora-tokens"]
NAMES += ["prefix-thd", "semi-packed", "hybrid-delta", "hybrid-mamba", "sinks", "latent", "wide-heads", "distilled"]
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    own = {"sinks": ("gpt_oss", "related", []), "latent": ("deepseek_v3", "related", [])}
    own["wide-heads"] = ("llama/wide", "related", [])
    cases = {name: (CASES | own)[name] for name in NAMES}
    return functools.cache(lambda device: Bench(tmp_path_factory.mktemp(device), "bf16", device, cases))


@pytest.mark.parametrize(
    ("device", "layout", "case"),
    [
        pytest.param("cpu", *own.values, marks=own.marks)
        for own in matrix(["dp2", "cp2-fsdp"], NAMES, ["dp2", *[None] * 6])
    ]
    + [pytest.param("cuda", layout, case, marks=NEEDS_GPU) for layout in ("one", "cp2") for case in NAMES],
)
def test_loss_and_raw_gradients_are_close_to_fp32s(bench, device, layout, case):
    results = bench(device).results(layout, case)
    assert_close_in_bf16(bench(device), case, results)
    _, expected, _ = bench(device).reference(case, adapted=tuple(results[0][-1]))
    for *_, gradients in results:
        found, wanted = (torch.cat([each[name].flatten() for name in expected]) for each in (gradients, expected))
        assert (found - wanted).norm() / wanted.norm() < POOLED_TOLERANCE
