"""Spanloom's Triton kernels on CPU tensors. test_triton.py runs this file where Triton is set to interpret."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from app.config import Optimizer, OptimizerConfig
from app.model.kernels import cross_entropy
from app.model.precision import WorkingWeights
from app.training import optimizer
from app.training.optimizer import Updater
from tests.helpers import tiny_model


@pytest.mark.parametrize(("scale", "softcap"), [(1.0, None), (0.25, None), (2.0, 1.5)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.01)])
@pytest.mark.parametrize("weighted", [False, True])
def test_the_cross_entropy_and_its_gradient(monkeypatch, scale, softcap, dtype, tolerance, weighted):
    """The rows end inside a block, and the wanted tokens lie in the first, a middle and the last."""
    monkeypatch.setattr(cross_entropy, "_BLOCK", 64)
    torch.manual_seed(0)
    logits, tokens = (4 * torch.randn(5, 150)).to(dtype), torch.tensor([0, 63, 64, 100, 149])
    logits[1, 140] = 300  # its exponential would overflow
    shares = torch.randn(5) if weighted else None
    wide = logits.double().requires_grad_()
    scores = wide * scale if softcap is None else softcap * torch.tanh(wide * scale / softcap)
    expected = F.cross_entropy(scores, tokens, reduction="none")
    expected.backward(torch.ones(5) if shares is None else shares)

    untouched = logits.clone()
    only_losses = cross_entropy.cross_entropy_(logits, tokens, None, scale, softcap, gradient=False)
    assert torch.equal(logits, untouched)
    losses = cross_entropy.cross_entropy_(logits, tokens, shares, scale, softcap, gradient=True)
    torch.testing.assert_close([only_losses, losses], [expected.float()] * 2)
    assert ((logits - wide.grad).norm(dim=1) <= tolerance * wide.grad.norm(dim=1)).all()


def test_a_token_that_is_nearly_certain_keeps_its_small_gradient():
    logits = torch.tensor([[20.0, 0.0]]).bfloat16()
    cross_entropy.cross_entropy_(logits, torch.tensor([0]), None, 1.0, None, gradient=True)
    other = torch.sigmoid(torch.tensor(-20.0)).item()
    assert logits[0].tolist() == pytest.approx([-other, other], rel=0.01)


class Run:
    """A large matrix, which Triton updates, beside a bias, which torch does."""

    def __init__(self, layer, route, name=Optimizer.adamw):
        self.layer = copy.deepcopy(layer)
        self.weights = WorkingWeights(self.layer, torch.bfloat16, lambda _: None)
        self.updater = Updater(self.layer, OptimizerConfig(weight_decay=0.1, name=name), route, self.weights)

    def step(self, number):
        generator = torch.Generator().manual_seed(number)
        for parameter in self.layer.parameters():
            parameter.grad = torch.randn(parameter.shape, generator=generator)
        self.updater.step(lr=0.01 * number, grad_norm=float(number))

    def working_weight(self):
        with self.weights.in_place():
            return self.layer.weight.float()


@pytest.fixture
def layer(monkeypatch):
    monkeypatch.setattr(optimizer, "SMALLEST_IN_TRITON", 1000)
    torch.manual_seed(0)
    return nn.Linear(70, 61)


def test_adamw_is_torchs_own_also_after_taking_over_its_state(layer):
    plain, ours, resumed = (Run(layer, route) for route in ("torch", "triton", "triton"))
    for number in range(1, 5):
        if number == 3:
            resumed.layer.load_state_dict(plain.layer.state_dict())
            resumed.updater.optimizer.load_state_dict(copy.deepcopy(plain.updater.optimizer.state_dict()))
        for run in (plain, ours, resumed)[: 3 if number >= 3 else 2]:
            run.step(number)
    for run in (ours, resumed):
        torch.testing.assert_close(run.layer.state_dict(), plain.layer.state_dict())
        torch.testing.assert_close(*(own.updater.optimizer.state_dict()["state"] for own in (run, plain)))


def test_under_muon_the_kernel_takes_only_adamws_share(layer):
    plain, ours = (Run(tiny_model("qwen3"), route, Optimizer.muon) for route in ("torch", "triton"))
    for run in (plain, ours):
        run.step(2)
    torch.testing.assert_close(ours.layer.state_dict(), plain.layer.state_dict())
    assert list(ours.updater._steps) == [ours.layer.get_input_embeddings().weight]


def test_the_update_writes_the_bf16_copy_and_a_loaded_weight_is_cast_again(layer):
    run = Run(layer, "triton")
    run.step(1)
    updated = run.layer.weight.detach().clone()
    run.layer.weight.data.zero_()  # which torch does not count as a change, so that a cast would show
    torch.testing.assert_close(run.working_weight(), updated, rtol=2**-7, atol=0)
    run.layer.load_state_dict(layer.state_dict())
    assert torch.equal(run.working_weight(), layer.weight.bfloat16().float())
