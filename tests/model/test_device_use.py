"""What a step does on its device: how often the host waits for it, and in which types it computes."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from app.batching.sampler import epoch_steps
from app.config import OptimizerConfig
from app.config.batches import BatchSettings
from app.model.precision import WorkingWeights
from app.training.optimizer import Updater
from benchmarks.trace.recorder import operator_body
from tests.helpers import ORDERS, engine_on_one_rank, load, pairs, reference_loss, tiny_model, whole_step


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if body := operator_body(func):
            with self:
                return body(*args, **kwargs or {})
        self.seen.append((func, args, kwargs or {}))
        return func(*args, **kwargs or {})


def test_a_step_reads_from_the_device_only_once(monkeypatch):
    """On a GPU, each such operation would make the host wait."""
    data, model = load(ORDERS, max_records=4), tiny_model("qwen3")
    engine = engine_on_one_rank(model)
    updater = Updater(model, OptimizerConfig(max_grad_norm=1e-3), engine.routes.optimizer, engine.parallel)
    [work] = engine.prefetched(epoch_steps(data.train, BatchSettings(), 1))
    lists, tolist = [], torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: lists.append(tensor) or tolist(tensor))
    with Operators() as operators:
        updater.step(1e-3, engine.backward(work)["grad_norm"])
    reading = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert [func for func, *_ in operators.seen if reading & set(func.tags)] == [] and len(lists) == 1


def test_bf16_casts_each_weight_once_in_a_step_and_sums_in_fp32():
    data, model = load(ORDERS, max_records=8), tiny_model("qwen3_moe")
    engine = engine_on_one_rank(model, "train.precision=bf16", "collator.max_tokens=100")
    masters = {parameter.data_ptr(): name for name, parameter in model.named_parameters()}
    streams = []
    model.model.layers[1].register_forward_hook(lambda _, __, output: streams.append(output.dtype))
    [work] = engine.prefetched(epoch_steps(data.train, BatchSettings(), 1))
    with Operators() as operators:
        engine.backward(work)

    def tensors(args):
        return [arg for arg in args if isinstance(arg, torch.Tensor)]

    read = [masters.get(arg.data_ptr()) for _, args, _ in operators.seen for arg in tensors(args)]
    assert len(work.passes) > 3 and sorted(filter(None, read)) == sorted(masters.values())
    products = [args for func, args, _ in operators.seen if func.__name__.startswith(("mm.", "bmm.", "_grouped_mm"))]
    wide = {arg.dtype for args in products if args[0].shape[-1] > 1 for arg in tensors(args)[:2]}  # all but RoPE's
    assert wide == set(streams) == {torch.bfloat16}
    assert {(p.dtype, p.grad.dtype) for p in model.parameters()} == {(torch.float32, torch.float32)}


def test_bf16_gradients_of_many_passes_add_up_without_loss():
    """A bf16 sum of equal parts would stop growing after 256 of them."""
    layer = nn.Linear(1, 1, bias=False)
    with WorkingWeights(layer, torch.bfloat16, lambda _: None).in_place():
        for _ in range(1000):
            layer(torch.ones(1, dtype=torch.bfloat16)).backward()
    assert layer.weight.grad.item() == 1000


@pytest.mark.parametrize(("side", "masked"), [("right", False), ("left", True)])
def test_right_padding_reaches_sdpa_without_a_mask_or_cudnn(side, masked):
    model = tiny_model("qwen3")
    model.set_attn_implementation("sdpa")
    torch.backends.cuda.enable_cudnn_sdp(True)
    engine = engine_on_one_rank(model, "collator=bshd", f"collator.padding_side={side}")
    with Operators() as operators:
        whole_step(engine, load(ORDERS, max_records=4).train, BatchSettings())
    masks = {kwargs.get("attn_mask") is not None for func, _, kwargs in operators.seen if "flash" in func.__name__}
    assert masks == {masked} and not torch.backends.cuda.cudnn_sdp_enabled()


def test_padding_past_a_models_positions_does_not_change_the_step():
    data, model, stock = load(ORDERS, max_records=4), *(tiny_model("gpt2", n_positions=200) for _ in range(2))
    engine = engine_on_one_rank(model, "collator=bshd", "collator.pad_to_multiple=256")
    expected = reference_loss(stock, pairs(data.train)).item()
    assert whole_step(engine, data.train, BatchSettings())["loss"] == pytest.approx(expected, rel=1e-5)
