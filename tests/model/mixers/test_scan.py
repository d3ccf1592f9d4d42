"""The route through flash-linear-attention, with its documented recurrences in place of its kernels."""

import pytest
import torch
import torch.nn.functional as F

from app.config.batches import BatchSettings
from app.model.mixers import scan
from tests.gpu_stand_ins import linear_attention
from tests.helpers import engine_on_one_rank, load, pairs, reference_loss, tiny_model, whole_step, write_lines
from tests.training.cases import RECORDS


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
