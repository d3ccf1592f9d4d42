import pytest
import torch

from app.training.adam8bit import AdamW8bit, state_bytes


@pytest.mark.parametrize(
    "shape", [(64, 256), (512, 16), (4, 96, 48), (4096,), (100, 63), pytest.param((256, 512), marks=pytest.mark.long)]
)
def test_it_follows_fp32_adam_with_the_state_that_the_dry_run_counts(shape):
    """The last is large enough to be compiled."""
    generator = torch.Generator().manual_seed(0)
    start = torch.randn(shape, generator=generator)
    weights = [torch.nn.Parameter(start.clone()) for _ in range(2)]
    settings = {"lr": 1e-2, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.1}
    ours, reference = AdamW8bit(weights[:1], **settings), torch.optim.AdamW(weights[1:], **settings)
    for _ in range(10):
        gradient = torch.randn(shape, generator=generator)
        for weight, optimizer in zip(weights, (ours, reference), strict=True):
            weight.grad = gradient.clone()
            optimizer.step()
    assert (weights[0] - weights[1]).norm() < 0.03 * (weights[1] - start).norm()
    held = sum(value.nbytes for name, value in ours.state[weights[0]].items() if name != "step")
    assert held == state_bytes(start) and (held < 0.32 * 8 * start.numel()) == (shape not in [(4096,), (100, 63)])
