import itertools
import weakref
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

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
from app.config.execution import Routes
from app.data.sample import Sample
from app.model.kernels.switch import using
from app.model.mixers.attention import cudnn, kernels
from app.model.mixers.attention.function import planned_attention
from app.model.mixers.attention.routes import fused_obstacle
from app.model.mixers.attention.segment import AttentionOptions
from app.model.mixers.context import MixerContext, following
from benchmarks.trace.recorder import operator_body
from tests.batching.strategies import collate
from tests.gpu_stand_ins import cuda_attention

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


@pytest.fixture
def flash_on_the_cpu():
    with cuda_attention():
        yield


def context(plan, positions=None):
    return MixerContext(SimpleNamespace(plan=plan, full_attention_plan=None, position_ids=positions))


def planned(own, *inputs, route="flash2", **options):
    """The kernels that the forward pass chose also run the backward pass."""
    with following(own), using(Routes(attention=route)):
        return planned_attention(None, *inputs, **options)[0]


def attend(q, k, v, own, options, route):
    """Over [tokens, heads, dim]."""
    scoring = {"scaling": options.scale, "sliding_window": options.window, "softcap": options.softcap}
    inputs = (tensor.transpose(0, 1)[None] for tensor in (q, k, v))
    return planned(own, *inputs, route=route, s_aux=options.sinks, dropout=options.dropout, **scoring)[0]


WINDOWS = [{}, {"window": 1}, {"window": 290}]
OPTIONS = [*WINDOWS, {"softcap": 0.7, "window": 20}, {"sinks": torch.arange(4.0, requires_grad=True)}]


@pytest.mark.parametrize("cp", [1, 2])
@pytest.mark.parametrize(
    ("route", "options", "spans"),
    [
        *itertools.product(["cpu_flash", "sdpa"], OPTIONS, [NO_SPANS, SPANS]),
        *itertools.product(["flash2", "cudnn"], [*WINDOWS, OPTIONS[-1]], [NO_SPANS]),
        ("flash2", {}, SPANS),
    ],
)
@pytest.mark.quick_every(3)
def test_every_route_matches_a_dense_mask(monkeypatch, flash_on_the_cpu, route, options, cp, spans):
    monkeypatch.setattr(cudnn, "SHORTEST_CALL", 100)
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
        outputs.append(attend(inputs[0][own], inputs[1][at_hand], inputs[2][at_hand], local, attention_options, route))
    found = torch.cat(outputs)[order.argsort()][real]

    weights, leaves = torch.randn_like(expected), inputs + [attention_options.sinks] * ("sinks" in options)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        torch.autograd.grad(found, leaves, weights), torch.autograd.grad(expected, leaves, weights)
    )


@pytest.mark.parametrize("spans", [NO_SPANS, SPANS])
def test_bf16_on_the_cpu_keeps_large_scores_exact(spans):
    """Every score is near 180, where bf16 steps by 1, so rounded scores would be off by tens of percent."""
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
        found = planned(context(plan), *heads_first, route="cpu_blocked", scaling=attention_options.scale)[0]
    expected = dense(*(tensor.double() for tensor in inputs), visible, attention_options)
    weights = torch.randn_like(found)
    results = [(output, *torch.autograd.grad(output, inputs, weights)) for output in (found, expected)]
    for one, other in zip(*results, strict=True):
        assert (one - other).norm() / other.norm() < 0.01
    assert not watch.calls and torch.backends.mkldnn.matmul.fp32_precision != "bf16"


def test_a_window_over_spans_is_kept_from_the_cuda_kernel():
    query, plan = torch.empty(1, 4, 8, dtype=torch.bfloat16), shard(batch(1, SPANS), 0, 1, Costs()).plan
    assert fused_obstacle(query, plan, AttentionOptions(1.0, window=9)) == "a window over bidirectional spans"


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
        if body := operator_body(func):
            with self:
                return body(*args, **kwargs or {})
        result = func(*args, **kwargs or {})
        if "flash" in func.__name__ or "efficient" in func.__name__:
            self.calls.append(func.__name__)
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            self._live[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self._live.values()))
        return result


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(("device", "route"), [("cpu", "cpu_flash"), ("cpu", "cpu_blocked"), ("meta", "flash2")])
@pytest.mark.quick_every(7)
def test_many_branches_on_one_prefix_do_not_each_keep_its_keys(monkeypatch, device, route, recompute):
    """The meta device takes the CUDA path."""
    plan = moved(branches(200, 1000), torch.device(device))
    inputs = [
        torch.ones(1, heads, 1600, 64, device=device, dtype=torch.bfloat16, requires_grad=True) for heads in (4, 2, 2)
    ]

    def layer(*inputs):
        return planned(context(plan), *inputs, route=route)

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


@pytest.mark.long
def test_a_shared_prefixs_gradient_is_summed_in_fp32(flash_on_the_cpu):
    """Identical branches add the same amount, and a bf16 sum would stop growing after 256 of them."""
    torch.manual_seed(0)
    prefix, count = 8, 512
    distinct = [torch.randn(prefix + 3, heads, 8).bfloat16() for heads in (4, 2, 2)]
    inputs = [torch.cat([t[:prefix], t[prefix:].repeat(count, 1, 1)]).requires_grad_() for t in distinct]
    added = []

    class Sums(Watch):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.__name__.startswith(("index_add", "index_put", "add_.")):
                added.append(args[0].dtype)  # the CPU itself would add in fp32 within one call, as CUDA does not
            return super().__torch_dispatch__(func, types, args, kwargs)

    output = attend(*inputs, context(branches(count, prefix)), AttentionOptions(0.3), "flash2")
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
    outputs = [attend(q, k, v, context(branches(3, 10)), AttentionOptions(0.3, dropout=0.5), "sdpa") for _ in range(2)]
    [gradient] = torch.autograd.grad(outputs[0].sum(), v)
    assert (gradient * v).sum().item() == pytest.approx(outputs[0].sum().item(), rel=1e-4)
    assert not torch.equal(*outputs)


@pytest.mark.parametrize(("spans", "window", "calls"), [(NO_SPANS, 9, 1), (SPANS, None, 2)])
def test_off_the_cpu_a_layer_is_one_flash_call_in_bf16_and_one_more_for_spans(spans, window, calls):
    """On meta tensors, through torch's own operators. Some models leave q and k in fp32."""
    plan = shard(batch(1, spans), 0, 1, Costs()).to(torch.device("meta")).plan
    kinds = [(4, torch.float32), (2, torch.float32), (2, torch.bfloat16)]
    inputs = [torch.empty(1, heads, 637, 8, device="meta", dtype=dtype, requires_grad=True) for heads, dtype in kinds]
    own = context(plan)
    with Watch() as watch:
        output = planned(own, *inputs, sliding_window=window)
        gradients = torch.autograd.grad(output.sum(), inputs)
    assert watch.calls == ["_flash_attention_forward.default"] * calls + ["_flash_attention_backward.default"] * calls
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
    torch.testing.assert_close(*(attend(q, k, v, own, options, route) for route in ("flash2", "sdpa")))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("options", [{}, {"window": 20}, {"softcap": 0.7}])
def test_the_tree_mask_gives_what_the_segments_do_and_gathers_no_keys(options):
    """Forwards only. The tree has branches off branches, a sample that ends inside another, and a second root."""
    torch.manual_seed(0)
    runs = [[(1, 150)], [(1, 90)], [(1, 90), (2, 70)], [(1, 90), (2, 30), (3, 9)], [(1, 20), (4, 40)], [(5, 33)]]
    ids = [np.concatenate([np.full(count, token, np.int32) for token, count in own]) for own in runs]
    samples = [Sample(row, np.zeros(len(row), bool)) for row in ids]
    part = shard(collate(samples, CollatorConfig(), 1, 0, share_prefixes=True), 0, 1, Costs())
    q, k, v = torch.randn(part.input_ids.numel(), 4, 16), *torch.randn(2, part.input_ids.numel(), 2, 16)
    inputs = q, k, v, context(part.plan, part.position_ids), AttentionOptions(0.3, **options)
    with mock.patch.object(attention_plan.AttentionPlan, "keys_of", side_effect=AssertionError):
        found = attend(*inputs, "flex")
    torch.testing.assert_close(found, attend(*inputs, "sdpa"))


def test_cudnn_sees_few_shapes_however_the_batches_vary():
    """It builds a plan for each."""
    rng, shapes = np.random.default_rng(0), set()
    for _ in range(300):
        lengths = rng.integers(1024, 4096, rng.integers(2, 7)).tolist()
        runs = [slice(start, end) for start, end in itertools.pairwise(np.cumsum([0, *lengths]))]
        [call] = attention_plan.AttentionPlan.of(lengths, np.arange(sum(lengths)), runs, [None] * len(runs), None).calls
        tokens, segments, longest = shape = cudnn.padded_sizes(call)
        assert sum(lengths) <= tokens <= 1.5 * sum(lengths) and segments >= len(lengths) and longest >= max(lengths)
        shapes.add(shape)
    assert len(shapes) <= 20


@pytest.mark.parametrize(
    ("sizes", "sinks", "kernel"),
    [((24, 24, 16), False, "_flash"), ((8, 8, 8), True, "_flash"), ((512,) * 3, False, "_efficient_attention")],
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
    if kernel == "_flash":  # torch's meta function for the other's backward pass does not match its schema
        with Watch():
            gradients = torch.autograd.grad(output.sum(), inputs + extra)
        assert [gradient.shape for gradient in gradients] == [tensor.shape for tensor in inputs + extra]
