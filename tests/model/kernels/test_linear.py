"""The routes of a linear layer, against fp64."""

import copy

import peft
import pytest
import torch
from torch import nn

from app.config.execution import Routes
from app.model.kernels import linear
from app.model.kernels.switch import using
from app.model.precision import WorkingWeights


def assert_exact(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert (one - other).norm() / other.norm() < 1e-6


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("route", ["onednn", "fused"])
def test_a_route_sums_the_gradients_of_several_passes_and_says_when_each_is_complete(route, bias):
    """The weight is also read directly, as a tied one is, so it is complete only after both of its uses."""
    if route == "onednn" and not torch.backends.mkldnn.is_available():
        pytest.skip("This torch has no oneDNN.")
    torch.manual_seed(0)
    layer, complete = nn.Linear(130, 257, bias), []
    exact = copy.deepcopy(layer).double()
    inputs, weights = torch.randn(2, 130, 101).mT.requires_grad_(), torch.randn(2, 101, 257)
    wide = inputs.detach().double().requires_grad_()
    working = WorkingWeights(layer, torch.float32, lambda master: complete.append(master.grad.clone()))
    for _ in range(2):
        with working.in_place(), using(Routes(linear=route)):
            found = linear.linear_forward(layer, inputs * layer.weight[0]).mul_(1)  # some models work in place
            found.backward(weights)
        expected = exact(wide * exact.weight[0])
        expected.backward(weights.double())
        assert_exact([own for own in complete if own.ndim == 2], [exact.weight.grad])
        complete.clear()
    gradients = [
        [inputs.grad, *(p.grad for p in layer.parameters())],
        [wide.grad, *(p.grad for p in exact.parameters())],
    ]
    assert_exact([found, *gradients[0]], [expected, *gradients[1]])


@pytest.mark.parametrize("dropout", [0.0, 0.4])
@pytest.mark.parametrize("input_trains", [False, True])
def test_the_fused_adapter_is_pefts_own(dropout, input_trains):
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=4, lora_alpha=12, lora_dropout=dropout, target_modules=["0"], init_lora_weights=False)
    [layer] = peft.inject_adapter_in_model(settings, nn.Sequential(nn.Linear(24, 40, dtype=torch.float64)))
    inputs, weights = torch.randn(2, 9, 24).double().requires_grad_(input_trains), torch.randn(2, 9, 40).double()
    leaves, results = [tensor for tensor in (inputs, *layer.parameters()) if tensor.requires_grad], []
    for route in ("fused", "stock"):
        torch.manual_seed(1)
        with using(Routes(adapter=route)):
            output = linear.adapter_forward(layer, inputs)
        results.append([output, *torch.autograd.grad(output, leaves, weights)])
    assert linear.has_plain_adapter(layer)
    assert_exact(*results)
