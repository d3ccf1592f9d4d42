from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from app.batching.steps import BatchSettings, epoch_steps
from app.model import matmul
from app.training.engine import Engine
from app.training.mesh import Mesh
from app.training.optimizer import build_optimizer, clip, update
from tests.helpers import ORDERS, configure, load, pairs, reference_loss, tiny_model


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("bias", [False, True])
def test_onednn_linear_matches_fp64(monkeypatch, bias):
    monkeypatch.setattr(matmul, "prefers_onednn", lambda: True)
    torch.manual_seed(0)
    layer, exact = matmul.OneDnnLinear(130, 257, bias), nn.Linear(130, 257, bias, dtype=torch.float64)
    exact.load_state_dict(layer.state_dict())
    inputs, weights = torch.randn(2, 130, 101).mT.requires_grad_(), torch.randn(2, 101, 257)
    found, expected = layer(inputs), exact(inputs.double())
    gradients = torch.autograd.grad(found, [inputs, *layer.parameters()], weights)
    wanted = torch.autograd.grad(expected, [inputs, *exact.parameters()], weights.double())
    for one, other in zip([found, *gradients], [expected, *wanted], strict=True):
        assert (one - other).norm() / other.norm() < 1e-6


def test_a_step_never_reads_a_value_from_the_device():
    """On a GPU, each such operation would make the host wait."""
    data, model = load(ORDERS, max_records=4), tiny_model("qwen3")
    config = configure()
    engine = Engine(model, config, Mesh(torch.device("cpu")), data.pad_id)
    optimizer = build_optimizer(model, config.optimizer)
    [work] = engine.prefetched(epoch_steps(data.train, BatchSettings(), 1))
    reads = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags):
                reads.append(func)
            return func(*args, **kwargs or {})

    with Watch():
        engine.backward(work)
        norm = clip(model, 1.0)
        update(optimizer, 1e-3)
        assert reads == []
        norm.item()
        assert len(reads) == 1


def test_compiled_layers_match_the_stock_model_and_are_not_compiled_for_each_batch():
    data, model, stock = load(ORDERS, max_records=12), tiny_model("qwen3"), tiny_model("qwen3")
    engine = Engine(model, configure("train.compile=true"), Mesh(torch.device("cpu")), data.pad_id)
    steps = epoch_steps(data.train, BatchSettings(records=3), 1)
    for number, work in enumerate(engine.prefetched(steps)):
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            engine.backward(replace(work, counts=[data.train.supervised.sum()]))
    reference_loss(stock, pairs(data.train)).backward()
    for found, expected in zip(model.parameters(), stock.parameters(), strict=True):
        assert (found.grad - expected.grad).norm() / expected.grad.norm() < 1e-5
