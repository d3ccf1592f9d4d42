import itertools
import weakref
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from app.batching import attention_plan
from app.batching.costs import Costs
from app.batching.microbatch import moved, shard
from app.config import CollatorConfig
from app.data.sample import Sample
from app.model.mixers.attention import kernels, routes
from app.model.mixers.attention.function import attend, planned_attention
from app.model.mixers.attention.routes import varlen_obstacle
from app.model.mixers.attention.segment import AttentionOptions
from app.model.mixers.context import MixerContext, following
from tests.batching.strategies import collate

NO_SPANS = ((), (), ())
LENGTHS = [600, 7, 30]
SPANS = [((0, 280), (280, 283), (440, 470)), ((0, 6),), ()]


def batch(cp, spans=NO_SPANS):
    documents = [Sample(np.zeros(n, np.int32), np.zeros(n, bool), own) for n, own in zip(LENGTHS, spans, strict=True)]
    whole = collate(documents, CollatorConfig(), cp, 0)
    whole.input_ids[0] = np.arange(whole.input_ids.size)  # so that a shard tells where its tokens came from
    return whole


def dense(q, k, v, visible, attention_options):
    scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(2, dim=1)) * attention_options.scale
    if attention_options.softcap:
        scores = attention_options.softcap * torch.tanh(scores / attention_options.softcap)
    weights = scores.exp() * visible
    sinks = 0 if attention_options.sinks is None else attention_options.sinks.exp()[:, None, None]
    return torch.einsum(
        "hqk,khd->qhd", weights / (weights.sum(-1, keepdim=True) + sinks), v.repeat_interleave(2, dim=1)
    )


def documented_flash(q, k, v, cu_q, cu_k, max_q, max_k, causal, scale, window_size_left, window_size_right, **_):
    """What torch documents for the CUDA kernel, which computes in fp32 whatever it is given."""
    assert (max_q, max_k) == (np.diff(cu_q).max(), np.diff(cu_k).max())
    assert (cu_q[-1], cu_k[-1]) == (len(q), len(k)) and causal == ((window_size_left, window_size_right) == (-1, 0))
    outputs = []
    for (q0, q1), (k0, k1) in zip(itertools.pairwise(cu_q), itertools.pairwise(cu_k), strict=True):
        age = (torch.arange(q0, q1) - q1)[:, None] - (torch.arange(k0, k1) - k1)
        visible = (age >= -window_size_right) | (window_size_right < 0)
        visible &= (age <= window_size_left) | (window_size_left < 0)
        outputs.append(dense(q[q0:q1].float(), k[k0:k1].float(), v[k0:k1].float(), visible, AttentionOptions(scale)))
    return torch.cat(outputs).to(q.dtype)


@pytest.fixture
def flash_on_the_cpu(monkeypatch):
    """In place of the two CUDA operators, so that torch's own `varlen_attn` and all of our code above it run."""
    usual_dispatch = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()

    def forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, **options):
        assert cu_q.dtype == cu_k.dtype == torch.int32
        output = documented_flash(q, k, v, cu_q.tolist(), cu_k.tolist(), max_q, max_k, causal, **options)
        return output, torch.zeros(q.shape[1], len(q)), None, None, None

    def backward(grad, q, k, v, output, lse, cu_q, cu_k, max_q, max_k, dropout, causal, *_, **options):
        with torch._C._ForceDispatchKeyGuard(*usual_dispatch), torch.enable_grad():  # an operator has no autograd
            inputs = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
            again = documented_flash(*inputs, cu_q.tolist(), cu_k.tolist(), max_q, max_k, causal, **options)
            assert torch.equal(again, output) and lse.shape == (q.shape[1], len(q))
            return torch.autograd.grad(again, inputs, grad)

    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", forward)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_backward", backward)


def context(plan):
    return MixerContext(SimpleNamespace(plan=plan))


def planned(own, *inputs, **options):
    with following(own):
        return planned_attention(None, *inputs, **options)[0]


WINDOWS = [{}, {"window": 1}, {"window": 290}]
OPTIONS = [*WINDOWS, {"softcap": 0.7, "window": 20}, {"sinks": torch.arange(4.0, requires_grad=True)}]


@pytest.mark.parametrize("cp", [1, 2])
@pytest.mark.parametrize(
    ("varlen", "options", "spans"),
    [
        *itertools.product([False], OPTIONS, [NO_SPANS, SPANS]),
        *itertools.product([True], WINDOWS, [NO_SPANS]),
        (True, {}, SPANS),
    ],
)
def test_both_back_ends_match_a_dense_mask(monkeypatch, flash_on_the_cpu, varlen, options, cp, spans):
    monkeypatch.setattr(attention_plan, "gather_limit", lambda tokens: tokens)  # several calls of each kind
    torch.manual_seed(0)
    whole, attention_options = batch(cp, spans), AttentionOptions(0.3, **options)
    inputs = [torch.randn(whole.input_ids.size, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    place, real = torch.arange(whole.input_ids.size), torch.from_numpy(~whole.padding_mask[0])
    slot, age = torch.bucketize(place, torch.from_numpy(whole.cu_seqlens_padded), right=True), place[:, None] - place
    visible = age >= 0
    for first, own in zip(whole.cu_seqlens_padded, spans, strict=False):
        for start, end in own:
            visible[first + start : first + end, first + start : first + end] = True
    visible &= (slot[:, None] == slot) & (age < options.get("window", 10**6))
    expected = dense(*inputs, visible, attention_options)[real]

    shards = [shard(whole, rank, cp, Costs()) for rank in range(cp)]
    order = torch.cat([part.input_ids[0] for part in shards])
    outputs = []
    for rank, part in enumerate(shards):
        own = at_hand = part.input_ids[0]
        if part.plan.exchange is not None:
            other = shards[1 - rank]
            at_hand = torch.cat([own, other.input_ids[0, other.plan.exchange.send_index]])
        local = context(replace(part.plan, exchange=None))
        outputs.append(attend(inputs[0][own], inputs[1][at_hand], inputs[2][at_hand], local, attention_options, varlen))
    found = torch.cat(outputs)[order.argsort()][real]

    weights, leaves = torch.randn_like(expected), inputs + [attention_options.sinks] * ("sinks" in options)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        torch.autograd.grad(found, leaves, weights), torch.autograd.grad(expected, leaves, weights)
    )


@pytest.mark.parametrize("spans", [NO_SPANS, SPANS])
def test_bf16_on_the_cpu_keeps_large_scores_exact(monkeypatch, spans):
    """Every score is near 180, where bf16 steps by 1, so rounded scores would be off by tens of percent."""
    monkeypatch.setattr(routes, "has_native_bf16", lambda: True)
    torch.manual_seed(0)
    plan, attention_options = shard(batch(1, spans), 0, 1, Costs()).plan, AttentionOptions(0.3)
    q, k, v = (torch.randn(sum(LENGTHS), heads, 8).bfloat16() for heads in (4, 2, 2))
    q[..., 0], k[..., 0] = 300, 2
    inputs, visible = [tensor.requires_grad_() for tensor in (q, k, v)], torch.zeros(len(q), len(q), dtype=torch.bool)
    for first, length, own in zip(np.cumsum([0, *LENGTHS]), LENGTHS, spans, strict=False):
        document = visible[first : first + length, first : first + length].fill_(True).tril_()
        for start, end in own:
            document[start:end, start:end] = True
    with Watch() as watch:
        heads_first = (tensor.transpose(0, 1)[None] for tensor in inputs)
        found = planned(context(plan), *heads_first, scaling=attention_options.scale)[0]
    expected = dense(*(tensor.double() for tensor in inputs), visible, attention_options)
    weights = torch.randn_like(found)
    results = [(output, *torch.autograd.grad(output, inputs, weights)) for output in (found, expected)]
    for one, other in zip(*results, strict=True):
        assert (one - other).norm() / other.norm() < 0.01
    assert not watch.calls and torch.backends.mkldnn.matmul.fp32_precision != "bf16"


def test_a_window_over_spans_is_kept_from_the_cuda_kernel():
    query, plan = torch.empty(1, 4, 8, dtype=torch.bfloat16), shard(batch(1, SPANS), 0, 1, Costs()).plan
    assert varlen_obstacle(query, plan, AttentionOptions(1.0, window=9)) == "a window over bidirectional spans"


def branches(count, prefix):
    """A plan for samples that add three tokens each to one prefix."""
    ids = [np.array([0] * prefix + [number + 1] * 3, np.int32) for number in range(count)]
    samples = [Sample(row, np.zeros(len(row), bool)) for row in ids]
    return shard(collate(samples, CollatorConfig(), 1, 0, share_prefixes=True), 0, 1, Costs()).plan


class Watch(TorchDispatchMode):
    """The attention operators that ran, and the most bytes that all results held at once."""

    def __init__(self):
        super().__init__()
        self.calls, self.peak, self._live = [], 0, weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func.namespace == "torch_attn" or "flash" in func.__name__ or "efficient" in func.__name__:
            self.calls.append(func.__name__)
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            self._live[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self._live.values()))
        return result


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(("device", "native_bf16"), [("cpu", False), ("cpu", True), ("meta", True)])
def test_many_branches_on_one_prefix_do_not_each_keep_its_keys(monkeypatch, device, native_bf16, recompute):
    """The meta device takes the CUDA path."""
    monkeypatch.setattr(routes, "has_native_bf16", lambda: native_bf16)
    plan = moved(branches(200, 1000), torch.device(device))
    inputs = [
        torch.ones(1, heads, 1600, 64, device=device, dtype=torch.bfloat16, requires_grad=True) for heads in (4, 2, 2)
    ]

    def layer(*inputs):
        return planned(context(plan), *inputs)

    def logged(kernel):
        return lambda *args, **kwargs: watch.calls.append(kernel.__name__) or kernel(*args, **kwargs)

    for kernel in (kernels.blocked_forward, kernels.blocked_backward):
        monkeypatch.setattr(kernels, kernel.__name__, logged(kernel))
    with Watch() as watch:
        (checkpoint(layer, *inputs, use_reentrant=False) if recompute else layer(*inputs)).sum().backward()
    every_copy = sum(plan.key_lengths) * 2 * 2 * 64 * 2  # keys and values, of two heads, in bf16
    assert watch.peak < every_copy / 2
    forwards, backwards = (sum(("backward" in name) == back for name in watch.calls) for back in (False, True))
    assert forwards == backwards * (2 if recompute else 1) > 0, "attention itself is not computed again"


def test_a_shared_prefixs_gradient_is_summed_in_fp32(flash_on_the_cpu):
    """Identical branches add the same amount, and a bf16 sum would stop growing after 256 of them."""
    torch.manual_seed(0)
    prefix, count = 8, 1024
    distinct = [torch.randn(prefix + 3, heads, 8).bfloat16() for heads in (4, 2, 2)]
    inputs = [torch.cat([t[:prefix], t[prefix:].repeat(count, 1, 1)]).requires_grad_() for t in distinct]
    added = []

    class Sums(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "index_add" in func.__name__ or "index_put" in func.__name__:
                added.append(args[0].dtype)  # the CPU itself would add in fp32 within one call, as CUDA does not
            return func(*args, **kwargs or {})

    output = attend(*inputs, context(branches(count, prefix)), AttentionOptions(0.3), varlen=True)
    with Sums():
        output[prefix:].sum().backward()
    one = [tensor.float().requires_grad_() for tensor in distinct]
    dense(*one, torch.ones(prefix + 3, prefix + 3).tril().bool(), AttentionOptions(0.3))[prefix:].sum().backward()
    for found, wanted in zip(inputs[1:], one[1:], strict=True):
        expected = count * wanted.grad[:prefix]
        assert (found.grad[:prefix] - expected).norm() / expected.norm() < 0.01
    assert set(added) == {torch.float32}


def test_dropout_is_the_same_in_both_passes():
    """The output is linear in the values, so it equals their gradient times them only under one mask."""
    torch.manual_seed(0)
    q, k, v = (torch.randn(19, heads, 8, requires_grad=True) for heads in (4, 2, 2))
    outputs = [
        attend(q, k, v, context(branches(3, 10)), AttentionOptions(0.3, dropout=0.5), varlen=False) for _ in range(2)
    ]
    [gradient] = torch.autograd.grad(outputs[0].sum(), v)
    assert (gradient * v).sum().item() == pytest.approx(outputs[0].sum().item(), rel=1e-4)
    assert not torch.equal(*outputs)


@pytest.mark.parametrize(("spans", "window", "calls"), [(NO_SPANS, 9, 1), (SPANS, None, 2)])
def test_off_the_cpu_a_layer_is_one_varlen_call_in_bf16_and_one_more_for_spans(spans, window, calls):
    """On meta tensors, through torch's own operators. Some models leave q and k in fp32."""
    plan = shard(batch(1, spans), 0, 1, Costs()).to(torch.device("meta")).plan
    kinds = [(4, torch.float32), (2, torch.float32), (2, torch.bfloat16)]
    inputs = [torch.empty(1, heads, 637, 8, device="meta", dtype=dtype, requires_grad=True) for heads, dtype in kinds]
    own = context(plan)
    with Watch() as watch:
        output = planned(own, *inputs, sliding_window=window)
        gradients = torch.autograd.grad(output.sum(), inputs)
    assert watch.calls == ["_varlen_attn.default"] * calls + ["_varlen_attn_backward.default"] * calls
    assert (output.shape, output.dtype) == ((1, 637, 4, 8), torch.bfloat16) and not own.observed.slow
    assert [gradient.shape for gradient in gradients] == [tensor.shape for tensor in inputs]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(("spans", "window"), [(NO_SPANS, None), (NO_SPANS, 20), (SPANS, None)])
def test_flex_attention_gives_what_the_segments_do(spans, window):
    """Forwards only, since it has no backward pass on a CPU. Half of the keys are another CP rank's."""
    torch.manual_seed(0)
    plan = shard(batch(2, spans), 0, 2, Costs()).plan
    own, options = context(replace(plan, exchange=None)), AttentionOptions(0.3, window, softcap=0.7)
    q, k, v = torch.randn(sum(plan.query_lengths), 4, 16), *torch.randn(2, plan.key_index.max() + 1, 2, 16)
    torch.testing.assert_close(*(attend(q, k, v, own, options, varlen) for varlen in (True, False)))


@pytest.mark.parametrize(
    ("sizes", "sinks", "kernel"),
    [
        ((24, 24, 16), False, "_varlen_attn"),
        ((8, 8, 8), True, "_varlen_attn"),
        ((512,) * 3, False, "_efficient_attention"),
    ],
    ids=["latent attention", "sinks", "wide heads"],
)
def test_off_the_cpu_these_take_one_fused_call_too(sizes, sinks, kernel):
    own = context(shard(batch(1), 0, 1, Costs()).to(torch.device("meta")).plan)
    meta = {"device": "meta", "dtype": torch.bfloat16, "requires_grad": True}
    inputs = [torch.empty(1, heads, 637, size, **meta) for heads, size in zip((4, 2, 2), sizes, strict=True)]
    extra = [torch.empty(4, **meta)] if sinks else []
    with Watch() as watch:
        output = planned(own, *inputs, s_aux=next(iter(extra), None))
    assert [call.startswith(kernel) for call in watch.calls] == [True]
    assert output.shape == (1, 637, 4, sizes[2]) and not own.observed.slow
    if kernel == "_varlen_attn":  # torch's meta function for the other's backward pass does not match its schema
        gradients = torch.autograd.grad(output.sum(), inputs + extra)
        assert [gradient.shape for gradient in gradients] == [tensor.shape for tensor in inputs + extra]
