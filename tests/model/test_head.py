import pytest
import torch
import torch.nn.functional as F

from app.model import head
from app.model.head import LogitTransform, summed_loss, token_losses


@pytest.mark.parametrize("count", [0, 1, 23])
@pytest.mark.parametrize(("scale", "softcap"), [(1.0, None), (0.25, None), (2.0, 1.5)])
def test_chunks_match_plain_cross_entropy(monkeypatch, count, scale, softcap):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 5 * 50)
    torch.manual_seed(0)
    inputs = [torch.randn(*shape, requires_grad=True) for shape in ((count, 8), (50, 8), (50,))]
    tokens = torch.randint(50, (count,))
    logits = F.linear(*inputs) * scale
    expected = F.cross_entropy(softcap * torch.tanh(logits / softcap) if softcap else logits, tokens, reduction="none")

    total = summed_loss(*inputs, tokens, LogitTransform(scale, softcap))
    torch.testing.assert_close(token_losses(*inputs, tokens, LogitTransform(scale, softcap)), expected)
    shares, each = torch.randn(count), token_losses(*inputs, tokens, LogitTransform(scale, softcap))
    wanted = torch.autograd.grad(expected, inputs, shares, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(each, inputs, shares), wanted)
    torch.testing.assert_close(total, expected.sum())
    torch.testing.assert_close(torch.autograd.grad(total / 7, inputs), torch.autograd.grad(expected.sum() / 7, inputs))
