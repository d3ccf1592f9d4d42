"""The route through flash-linear-attention, with its documented recurrences in place of its kernels."""

import functools

import pytest
import torch
import torch.nn.functional as F
from transformers.models.qwen3_5 import modeling_qwen3_5

from app.compat.layers import GATED_DELTA_RULE, in_plain_torch
from app.config.batches import BatchSettings
from app.model.kernels.candidates import Candidates
from app.model.kernels.switch import active
from app.model.mixers import scan
from app.training.checks import check_start
from tests.gpu_stand_ins import linear_attention
from tests.helpers import ORDERS, engine_on_one_rank, load, pairs, reference_loss, tiny_model, whole_step, write_lines
from tests.training.cases import RECORDS
from tests.training.kernel_rank import with_spoiled_backward

PLAIN_SCAN = in_plain_torch(getattr(modeling_qwen3_5, GATED_DELTA_RULE))  # before any test has hooked it


@pytest.mark.parametrize(
    ("family", "name"), [("qwen3_5", "gated_delta_rule"), ("kimi_linear", "kda"), ("nemotron_h", "simple_gla")]
)
def test_one_call_for_each_depth_gives_the_stock_gradient(tmp_path, monkeypatch, family, name):
    calls = []
    monkeypatch.setattr(scan, "fused_kernel", lambda wanted, _: {name: linear_attention(calls)}[wanted])
    data = load(write_lines(tmp_path / "d.jsonl", [RECORDS["related"][at] for at in (0, 2, 5, 6)])).train
    model, stock = tiny_model(family), tiny_model(family)
    found = whole_step(engine_on_one_rank(model), data, BatchSettings())
    expected = reference_loss(stock, pairs(data))
    expected.backward()
    assert found["loss"] == pytest.approx(expected.item(), rel=1e-5)
    wanted = {name: p.grad for name, p in stock.named_parameters() if p.grad is not None}
    ours = dict(model.named_parameters())
    one, other = (torch.cat([t.flatten() for t in each]) for each in ([ours[n].grad for n in wanted], wanted.values()))
    assert F.mse_loss(one, other).sqrt() / other.square().mean().sqrt() < 1e-5

    # Two roots; two answers that part; and a second exchange after one of them.
    scans = sum(hasattr(module, "A_log") for module in model.modules())
    assert [len(call) for call in calls] == [2, 2, 1] * scans
    assert sum(map(sum, calls)) == scans * found["computed_tokens"] < scans * data.lengths.sum()


@pytest.mark.parametrize("collator", ["thd", "bshd"])
@pytest.mark.parametrize("fault", ["halves", "crashes"])
@pytest.mark.quick_every(3)
def test_a_packages_kernel_inside_transformers_is_proved_and_the_reference_does_not_run_it(
    monkeypatch, collator, fault
):
    """transformers wraps its torch function with whichever package is installed."""
    plain = PLAIN_SCAN
    spoiled, routes_in_force = with_spoiled_backward(plain, fault), set()

    @functools.wraps(plain)
    def from_package(*args, **kwargs):
        routes_in_force.add(active().scan)
        return spoiled(*args, **kwargs)

    monkeypatch.setattr(modeling_qwen3_5, GATED_DELTA_RULE, from_package)
    monkeypatch.setattr(Candidates, "_scan", lambda _, route: None if route == "stock" else "it is missing")
    data, engine = load(ORDERS, max_records=4), engine_on_one_rank(tiny_model("qwen3_5"), f"collator={collator}")
    check_start(engine, data)
    [problem] = engine.execution.problems
    assert problem.startswith("routes.scan=stock failed") and problem.endswith("Using routes.scan=torch.")
    assert routes_in_force == {"stock"}
