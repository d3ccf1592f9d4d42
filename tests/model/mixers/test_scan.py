"""The route through flash-linear-attention, with its documented recurrences in place of its kernels."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from app.config.batches import BatchSettings
from app.model.mixers import scan
from tests.helpers import engine_on_one_rank, load, pairs, reference_loss, tiny_model, whole_step, write_lines
from tests.training.cases import RECORDS


def recurrence(calls):
    def kernel(q, k, v, g, beta=None, *, initial_state, output_final_state, cu_seqlens, cu_seqlens_cpu, **options):
        """States are [sequences, heads, K, V]. With `beta` this is the delta rule, and without it simple GLA."""
        assert len(q) == 1 and output_final_state and cu_seqlens.equal(cu_seqlens_cpu) and cu_seqlens[-1] == q.shape[1]
        calls.append(cu_seqlens.diff().tolist())
        if options.get("use_qk_l2norm_in_kernel"):
            q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
        outputs, last = [], []
        for number, bounds in enumerate(itertools.pairwise(cu_seqlens.tolist())):
            state = torch.zeros(*k.shape[2:], v.shape[3]) if initial_state is None else initial_state[number]
            for at in range(*bounds):
                state, value = state * g[0, at].exp().view(len(state), -1, 1), v[0, at]
                if beta is not None:
                    value = beta[0, at, :, None] * (value - torch.einsum("hk,hkv->hv", k[0, at], state))
                state = state + k[0, at, :, :, None] * value[:, None]
                outputs.append(torch.einsum("hk,hkv->hv", q[0, at], state) * options.get("scale", q.shape[3] ** -0.5))
            last.append(state)
        return torch.stack(outputs)[None], torch.stack(last)

    return kernel


@pytest.mark.parametrize(
    ("family", "name"), [("qwen3_5", "gated_delta_rule"), ("kimi_linear", "kda"), ("nemotron_h", "simple_gla")]
)
def test_one_call_for_each_depth_gives_the_stock_gradient(tmp_path, monkeypatch, family, name):
    calls = []
    monkeypatch.setattr(scan, "fused_kernel", lambda wanted, _: {name: recurrence(calls)}[wanted])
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
