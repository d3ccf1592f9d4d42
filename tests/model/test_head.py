import pytest
import torch
import torch.nn.functional as F

from app.model import heads as head
from app.model.heads import ChunkedHead, LogitTransform

TRANSFORMS = [(1.0, None), (0.25, None), (2.0, 1.5)]


@pytest.mark.parametrize("count", [0, 1, 23])
@pytest.mark.parametrize(("scale", "softcap"), TRANSFORMS)
def test_chunks_match_plain_cross_entropy(monkeypatch, count, scale, softcap):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 5 * 50)
    torch.manual_seed(0)
    inputs = [torch.randn(*shape, requires_grad=True) for shape in ((count, 8), (50, 8), (50,))]
    tokens = torch.randint(50, (count,))
    logits = F.linear(*inputs) * scale
    expected = F.cross_entropy(softcap * torch.tanh(logits / softcap) if softcap else logits, tokens, reduction="none")

    chunked = ChunkedHead(LogitTransform(scale, softcap))
    total, each = chunked.summed_loss(*inputs, tokens), chunked.token_losses(*inputs, tokens)
    torch.testing.assert_close(each, expected)
    shares = torch.randn(count)
    wanted = torch.autograd.grad(expected, inputs, shares, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(each, inputs, shares), wanted)
    mapped = chunked.mapped(*inputs, lambda logits, rows: F.cross_entropy(logits, tokens[rows], reduction="none"))
    torch.testing.assert_close((mapped, torch.autograd.grad(mapped, inputs, shares)), (expected, wanted))
    torch.testing.assert_close(total, expected.sum())
    torch.testing.assert_close(torch.autograd.grad(total / 7, inputs), torch.autograd.grad(expected.sum() / 7, inputs))


def test_in_bf16_a_token_that_is_nearly_certain_keeps_its_small_gradient():
    """Its probability rounds to 1 in bf16, so subtracting 1 afterwards would leave nothing."""
    hidden, weight = torch.tensor([[8.0, 0.0]]).bfloat16().requires_grad_(), torch.eye(2).bfloat16()
    ChunkedHead().summed_loss(hidden, weight, None, torch.tensor([0])).backward()
    other = torch.sigmoid(torch.tensor(-8.0)).item()
    assert hidden.grad[0].tolist() == pytest.approx([-other, other], rel=0.01)
