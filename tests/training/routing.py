"""Pins an MoE's routing to the tokens' ids, so that bf16 and fp32 send each token to the same experts."""

import functools

import torch
from torch.overrides import TorchFunctionMode

from app.model.mixers.context import current


class _ChoosingById(TorchFunctionMode):
    """Every `topk` picks by a fixed random table of the tokens. The values are still the router's own."""

    def __init__(self, ids):
        super().__init__()
        self.ids = ids

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function not in (torch.topk, torch.Tensor.topk):
            return function(*args, **kwargs or {})
        scores, count = args[0], args[1] if len(args) > 1 else kwargs["k"]
        table = torch.rand(int(self.ids.max()) + 1, 256, generator=torch.Generator().manual_seed(0))
        preferences = table[self.ids.flatten().cpu(), : scores[0].numel()].view(scores.shape).to(scores.device)
        chosen = preferences.topk(count).indices
        return torch.return_types.topk((scores.gather(-1, chosen), chosen))


def pin_routing(model):
    latest = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: latest.append(args[0]))

    def pinned(forward, *args, **kwargs):
        ids = latest[-1] if current() is None else current().batch.input_ids  # which a recomputed layer needs
        with _ChoosingById(ids):
            return forward(*args, **kwargs)

    for parent in model.modules():
        if any({"has_gate", "is_transposed"} <= vars(child).keys() for child in parent.children()):
            parent.forward = functools.partial(pinned, parent.forward)
