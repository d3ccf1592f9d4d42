"""The auxiliary load-balancing loss of a mixture of experts (Fedus, Zoph and Shazeer's Switch Transformer)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from app.messages import UserError


def summed_aux_loss(router_logits: Sequence[Tensor] | None, uses: Tensor, chosen: int) -> Tensor:
    """The loss of a micro-batch, pooled over the layers as transformers pools it, times its number of tokens.

    `router_logits` are [positions, experts] for each layer, and each token goes to `chosen` experts. A position
    counts once for each sample that `uses` it, so neither padding nor prefix sharing changes the result.
    """
    if not router_logits:
        raise UserError("This model does not return its router logits. Add objective.balance_weight=0.")
    weights = uses.float()
    experts = router_logits[0].shape[-1]
    picks, preferences = torch.zeros(2, experts, device=uses.device).unbind()
    for logits in router_logits:
        probabilities = logits.reshape(-1, experts).float().softmax(dim=-1)
        picked = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(chosen).indices, 1)
        picks, preferences = picks + weights @ picked, preferences + weights @ probabilities
    return experts * (picks @ preferences) / (len(router_logits) ** 2 * weights.sum().clamp(min=1))
