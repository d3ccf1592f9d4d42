import itertools
import weakref

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from app.batching.collators import collate
from app.batching.costs import Costs
from app.batching.microbatch import shard
from app.config import CollatorConfig
from app.data.sample import Sample
from app.model import attention, kernels
from app.model.kernels import Scoring, attend_segments, attend_varlen

LENGTHS = [600, 7, 30]
SPANS = [((0, 280), (280, 283), (440, 470)), ((0, 6),), ()]


def batch(cp, spans=((), (), ())):
    documents = [Sample(np.zeros(n, np.int32), np.zeros(n, bool), own) for n, own in zip(LENGTHS, spans, strict=True)]
    whole = collate(documents, CollatorConfig(), cp, 0)
    whole.input_ids[0] = np.arange(whole.input_ids.size)  # so that a shard tells where its tokens came from
    return whole


def dense(q, k, v, visible, scoring):
    scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(2, dim=1)) * scoring.scale
    if scoring.softcap:
        scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
    weights = scores.exp() * visible
    sinks = 0 if scoring.sinks is None else scoring.sinks.exp()[:, None, None]
    return torch.einsum(
        "hqk,khd->qhd", weights / (weights.sum(-1, keepdim=True) + sinks), v.repeat_interleave(2, dim=1)
    )


def documented_varlen(q, k, v, cu_q, cu_k, max_q, max_k, *, scale, window_size, enable_gqa=False):
    """What torch documents for the CUDA kernel."""
    assert cu_q.dtype == cu_k.dtype == torch.int32 and (max_q, max_k) == (cu_q.diff().max(), cu_k.diff().max())
    visible = torch.zeros(len(q), len(k), dtype=torch.bool)
    for (q0, q1), (k0, k1) in zip(itertools.pairwise(cu_q), itertools.pairwise(cu_k), strict=True):
        age = (torch.arange(q0, q1) - q1)[:, None] - (torch.arange(k0, k1) - k1)
        visible[q0:q1, k0:k1] = ((age >= -window_size[1]) | (window_size[1] < 0)) & (
            (age <= window_size[0]) | (window_size[0] < 0)
        )
    return dense(q, k, v, visible, Scoring(scale))


@pytest.mark.parametrize("spans", [((), (), ()), SPANS])
@pytest.mark.parametrize("cp", [1, 2])
@pytest.mark.parametrize(
    ("attend", "options"),
    [
        *itertools.product([attend_segments, attend_varlen], [{}, {"window": 1}, {"window": 290}]),
        (attend_segments, {"softcap": 0.7, "window": 20}),
        (attend_segments, {"sinks": torch.arange(4.0)}),
    ],
)
def test_both_back_ends_match_a_dense_mask(monkeypatch, attend, options, cp, spans):
    monkeypatch.setattr(kernels, "varlen_attn", documented_varlen)
    torch.manual_seed(0)
    whole, scoring = batch(cp, spans), Scoring(0.3, **options)
    inputs = [torch.randn(whole.input_ids.size, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    place, real = torch.arange(whole.input_ids.size), torch.from_numpy(~whole.padding_mask[0])
    slot, age = torch.bucketize(place, torch.from_numpy(whole.cu_seqlens_padded), right=True), place[:, None] - place
    visible = age >= 0
    for first, own in zip(whole.cu_seqlens_padded, spans, strict=False):
        for start, end in own:
            visible[first + start : first + end, first + start : first + end] = True
    visible &= (slot[:, None] == slot) & (age < options.get("window", 10**6))
    expected = dense(*inputs, visible, scoring)[real]

    shards = [shard(whole, rank, cp, Costs()) for rank in range(cp)]
    order = torch.cat([part.input_ids[0] for part in shards])
    outputs = []
    for rank, part in enumerate(shards):
        keys = part.input_ids[0]
        if part.plan.exchange is not None:
            other = shards[1 - rank]
            keys = torch.cat([keys, other.input_ids[0, other.plan.exchange.send_index]])[part.plan.key_index]
        elif part.plan.key_index is not None:
            keys = keys[part.plan.key_index]
        if attend is attend_varlen and kernels.varlen_obstacle(inputs[0].half(), inputs[2], part.plan, scoring):
            assert spans is SPANS and "window" in options
            return
        outputs.append(attend(inputs[0][part.input_ids[0]], inputs[1][keys], inputs[2][keys], part.plan, scoring))
    found = torch.cat(outputs)[order.argsort()][real]

    weights = torch.randn_like(expected)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        torch.autograd.grad(found, inputs, weights), torch.autograd.grad(expected, inputs, weights)
    )


@pytest.mark.parametrize(("spans", "window"), [(((), (), ()), 9), (SPANS, None)])
def test_torchs_own_varlen_operator_takes_our_arguments(spans, window):
    """On meta tensors: shapes, types and the signature, forwards and backwards."""
    plan = shard(batch(2, spans), 0, 2, Costs()).to(torch.device("meta")).plan
    sizes = [(sum(plan.query_lengths), 4), (sum(plan.key_lengths), 2), (sum(plan.key_lengths), 2)]
    inputs = [torch.empty(*size, 8, device="meta", dtype=torch.bfloat16, requires_grad=True) for size in sizes]
    assert kernels.varlen_obstacle(inputs[0], inputs[2], plan, Scoring(1.0, window=window)) is None
    output = attend_varlen(*inputs, plan, Scoring(1.0, window=window))
    assert [grad.shape for grad in torch.autograd.grad(output.sum(), inputs)] == [tensor.shape for tensor in inputs]


def test_on_cuda_a_layer_is_one_varlen_call_in_bf16(monkeypatch):
    """With fake tensors, given as autocast leaves them: q and k in fp32."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    calls = []
    monkeypatch.setattr(kernels, "varlen_attn", lambda *inputs, **options: calls.append(inputs) or inputs[0])
    plan = shard(batch(1), 0, 1, Costs()).plan
    with FakeTensorMode(), torch.no_grad():
        q, k = (torch.empty(1, heads, sum(LENGTHS), 8, device="cuda") for heads in (4, 2))
        context = attention.PlanContext(plan, None, False, attention.Observed())
        output, _ = attention.planned_attention(
            None, q, k, torch.empty_like(k, dtype=torch.bfloat16), None, spanloom=context
        )
    [(q, k, v, cu_q, cu_k, *longest)] = calls
    assert [(*t.shape, t.dtype) for t in (q, k, v)] == [(637, heads, 8, torch.bfloat16) for heads in (4, 2, 2)]
    assert (cu_q.tolist(), cu_k.tolist(), longest) == ([0, 600, 607, 637], [0, 600, 607, 637], [600, 600])
    assert output.shape == (1, 637, 4, 8) and not context.observed.obstacles


def test_gathered_keys_are_rebuilt_and_attention_is_not(monkeypatch):
    part, gathered, calls = shard(batch(2), 0, 2, Costs()), [], []
    monkeypatch.setattr(attention, "_all_to_all", lambda sent, _, counts, __: sent.new_ones(sum(counts), 2, 16))

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            calls.append(func.__name__)
            if func is torch.ops.aten.index_select.default:
                gathered.append(weakref.ref(result.untyped_storage()))
            return result

    inputs = [torch.randn(1, heads, part.input_ids.numel(), 8, requires_grad=True) for heads in (4, 2, 2)]
    context = attention.PlanContext(part.plan, object(), False, attention.Observed())
    with Watch():
        output, _ = attention.planned_attention(None, *inputs, None, spanloom=context)
        assert [storage() for storage in gathered] == [None, None]
        forward = calls.count("_scaled_dot_product_flash_attention_for_cpu.default")
        output.sum().backward()
    assert len(gathered) >= 4
    assert calls.count("_scaled_dot_product_flash_attention_for_cpu.default") == forward > 0
