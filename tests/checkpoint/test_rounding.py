"""A 16-bit export keeps an update that is much smaller than the spacing of its values."""

import json

import peft
import pytest
import torch
from safetensors.torch import save_file

from app import api
from app.checkpoint.rounding import rounded
from tests.checkpoint.test_export import export, tensors
from tests.helpers import ORDERS, save_tiny, stock_model, train

NARROW = [torch.bfloat16, torch.float16]


def neighbours(values, dtype):
    """Return the values of `dtype` just below and just above each value."""
    nearest = values.to(dtype)
    down, up = (torch.nextafter(nearest, torch.full_like(nearest, end)) for end in (-torch.inf, torch.inf))
    return torch.where(nearest > values, down, nearest), torch.where(nearest < values, up, nearest)


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("value", [1.0003, -1.0003, 0.9999, -3.14159, 2e-8, -1e-7])
def test_a_value_becomes_each_neighbour_in_proportion_to_its_nearness(dtype, value):
    values = torch.full([300_000], value)  # more than one chunk
    low, high = neighbours(values[0], dtype)
    result = rounded(values, dtype, "name")
    share = ((values[0] - low) / (high.float() - low)).item()
    assert ((result == low) | (result == high)).all()
    assert (result == high).double().mean().item() == pytest.approx(share, abs=4 * (share / len(values)) ** 0.5)


@pytest.mark.parametrize("dtype", NARROW)
def test_every_value_that_the_type_holds_stays_bit_for_bit(dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    every = every[~every.isnan()]
    for values, original in [(every.float(), None), (every.float() + 0.0, every)]:  # adding 0 loses a zero's sign
        assert torch.equal(rounded(values, dtype, "name", original).view(torch.int16), every.view(torch.int16))


def test_a_wider_bases_unchanged_values_are_rounded_to_the_nearest_beside_changed_and_new_rows():
    original = torch.randn(3, 1000, generator=torch.Generator().manual_seed(0))
    values = torch.cat([original[:2], original[2:] + 1e-4, original[:1]])
    is_nearest = (rounded(values, torch.bfloat16, "name", original) == values.bfloat16()).all(dim=1)
    assert is_nearest.tolist() == [True, True, False, False]


def test_a_second_export_does_not_round_up_the_same_values():
    base = torch.ones(100_000).bfloat16()
    first = rounded(base.float() + 2**-7 / 10, torch.bfloat16, "name", base)
    second = rounded(first.float() + 2**-7 / 10, torch.bfloat16, "name", first)
    assert ((first > base) & (second > first)).double().mean().item() == pytest.approx(0.01, abs=0.002)


@pytest.mark.parametrize(
    ("dtype", "method"),
    [
        ("bfloat16", "lora.rank=2 optimizer.lr=3e-5"),
        ("bfloat16", "optimizer.lr=1e-5"),
        ("float16", "optimizer.lr=1e-6"),
    ],
)
@pytest.mark.long
def test_the_default_export_keeps_a_small_update(tmp_path, dtype, method):
    base = save_tiny(tmp_path / "base", dtype=dtype)
    old = tensors(base)
    save_file(old := old | {"lm_head.weight": old["model.embed_tokens.weight"].clone()}, base / "model.safetensors")
    new = tensors(out := export(base, method, "train.precision=fp32"))
    if "lora" in method:
        exact = (
            peft.PeftModel.from_pretrained(stock_model(base), out.parent / "adapter").merge_and_unload().state_dict()
        )
    else:
        exact = tensors(export(base, method, "train.precision=fp32 export.dtype=fp32"))

    def kept(weights):
        """Return the share of the exact update that the weights have, along its direction."""
        update, own = (torch.cat([(w[n].double() - old[n]).flatten() for n in old]) for w in (exact, weights))
        return (own @ update / (update @ update)).item()

    assert {tensor.dtype for tensor in new.values()} == {getattr(torch, dtype)}
    assert kept(new) == pytest.approx(1, abs=0.15)
    assert kept({name: tensor.to(getattr(torch, dtype)) for name, tensor in exact.items()}) < 0.3
    assert torch.equal(new["lm_head.weight"], new["model.embed_tokens.weight"])


@pytest.mark.long
@pytest.mark.parametrize("method", ["lora.rank=null", "lora.rank=2 lora.experts=true"])
def test_sharded_ranks_and_app_export_write_the_same_bytes(tmp_path, method):
    base = save_tiny(tmp_path / "base", "qwen3_moe", dtype="bfloat16")
    train(
        run := tmp_path / "run",
        f"model.name_or_path={base} dataset=chat dataset.path={ORDERS} dataset.max_records=4 train.max_steps=1",
        "optimizer.warmup_steps=0 train.show_answers=0 checkpoint.every=1 parallel.dp=2 parallel.shard=true",
        f"parallel.ep=2 {method}",
    )
    api.export([f"export.run={run}", f"output_dir={tmp_path / 'again'}"])
    own, again = ((folder / "model.safetensors").read_bytes() for folder in (run / "model", tmp_path / "again"))
    assert own == again != (base / "model.safetensors").read_bytes()


@pytest.mark.long
def test_a_model_trained_from_scratch_has_its_configs_type_and_the_same_bytes_each_time(tmp_path):
    base = save_tiny(tmp_path / "base", "mistral3")
    settings = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(settings | {"dtype": "bfloat16"}))
    out = export(base, "model.random_init=true checkpoint.every=1")
    torch.rand(1)
    api.export([f"export.run={out.parent}", f"output_dir={tmp_path / 'again'}"])
    assert {tensor.dtype for name, tensor in tensors(out).items() if "language" in name} == {torch.bfloat16}
    torch.testing.assert_close(tensors(tmp_path / "again"), tensors(out), rtol=0, atol=0)
