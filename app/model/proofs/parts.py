"""This module proves the routes of linear layers, adapters, norms, MLPs, RoPE, scans, experts and the head."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from app.compat.layers import own_loop
from app.config.execution import PLAIN, Routes
from app.model.heads import ChunkedHead, LogitTransform
from app.model.kernels.switch import Example, using
from app.model.mixers.context import MixerContext, following
from app.model.precision import autocast
from app.model.proofs.comparison import Results, backward_pass, gradients_of, random_values, require_agreement, widened
from app.model.proofs.copies import Forward, ModuleCopy
from app.model.traits import expert_projections

_TOKENS = 77
# Liger's norm switches kernels at this many narrow rows, which a per-head norm reaches in a real micro-batch.
_MANY_ROWS, _NARROW = 2**15 + 5, 256
PROVED_EXPERTS = 4
_HEAD_WIDTH, _HEAD_CHUNK = 64, 32  # the kernel depends on the vocabulary's size, and not on the model's width


def prove_module(part: str, module_copy: ModuleCopy, routes: Routes, dtype: torch.dtype) -> None:
    """Prove a linear layer, an adapted one, a norm or an MLP against its class's own forward pass."""
    module: Any = module_copy.module
    width = len(module.weight) if part == "norm" else (module.gate_proj if part == "activation" else module).in_features
    has_many_rows = part == "norm" and width <= _NARROW and module_copy.device.type != "cpu"
    for rows in (_TOKENS, _MANY_ROWS) if has_many_rows else (_TOKENS,):
        inputs = random_values(1, rows, width, device=module_copy.device)
        _prove_against(functools.partial(type(module).forward, module), module, module_copy, inputs, routes, dtype)


def _prove_against(
    reference: Forward, ours: Forward, module_copy: ModuleCopy, inputs: Tensor, routes: Routes, dtype: torch.dtype
) -> None:
    require_agreement(
        lambda: module_copy.differentiate(ours, inputs.to(dtype), routes, dtype),
        lambda: module_copy.differentiate(reference, inputs, PLAIN, torch.float32),
        dtype,
    )


def prove_call(example: Example, context: MixerContext | None, routes: Routes, dtype: torch.dtype) -> None:
    """Prove RoPE, a convolution or a scan against its plain route, on the values that the model called it with."""

    def run(routes: Routes, in_fp32: bool) -> Results:
        arguments: dict[Any, Any] = dict(enumerate(example.args)) | example.kwargs
        arguments = widened(arguments) if in_fp32 else arguments
        leaves = {}
        for key, value in arguments.items():
            # RoPE's tables never train, and its fused kernel gives them no gradient.
            is_table = example.function.__name__ == "apply_rotary_pos_emb" and key not in (0, 1)
            if isinstance(value, Tensor) and value.is_floating_point() and not is_table:
                name = f"argument {key + 1}" if isinstance(key, int) else key
                arguments[key] = leaves[name] = value.detach().clone().requires_grad_()
        args = [arguments.pop(place) for place in range(len(example.args))]
        with using(routes), following(context):
            with autocast(example.args[0].device, dtype is torch.bfloat16 and not in_fp32):
                output = example.function(*args, **arguments)
            return backward_pass(output) | gradients_of(leaves)

    require_agreement(lambda: run(routes, False), lambda: run(PLAIN, True), dtype, lambda: run(PLAIN, False))


def prove_experts(module_copy: ModuleCopy, routes: Routes, dtype: torch.dtype) -> None:
    """Prove a few experts against the class's own loop over dense weights. One of them gets no token."""
    experts: Any = module_copy.module
    device = module_copy.device
    with module_copy.filled(torch.float32):
        weight = getattr(experts, expert_projections(experts)[0])
        count, width = len(weight), weight.shape[1 if experts.is_transposed else 2]
    inputs = random_values(_TOKENS, width, device=device)
    preferences = random_values(_TOKENS, max(count - 1, 1), device=device, seed=1)
    top = preferences.topk(min(2, preferences.shape[1]))

    def run(function: Any, routes: Routes, dtype: torch.dtype) -> Results:
        weights = top.values.sigmoid().bfloat16().to(dtype).requires_grad_()
        results = module_copy.differentiate(
            lambda rows: function(rows, top.indices, weights), inputs.to(dtype), routes, dtype
        )
        assert weights.grad is not None
        return results | {"gradient of the routing weights": weights.grad}

    def dense(*args: Tensor) -> Tensor:
        return own_loop(experts)(_with_dense_weights(experts), *args)

    all_experts, experts.num_experts = experts.num_experts, count
    try:
        reference = functools.partial(run, dense, PLAIN)
        require_agreement(
            lambda: run(experts, routes, dtype), lambda: reference(torch.float32), dtype, lambda: reference(dtype)
        )
    finally:
        experts.num_experts = all_experts


def _with_dense_weights(experts: Any) -> Any:
    """Return a view of the experts in which each projection is one dense tensor, with any adapter added to it."""
    dense = {}
    for name in expert_projections(experts):
        dense[name] = getattr(experts, name)  # NF4's are dequantized as they are read
        if scaling := getattr(experts, f"{name}_lora_scaling", None):
            change = getattr(experts, f"{name}_lora_B") @ getattr(experts, f"{name}_lora_A") * scaling
            dense[name] = dense[name] + (change.mT if experts.is_transposed else change)
    view: Any = object.__new__(type(type(experts).__name__, (type(experts),), dense))
    vars(view).update(vars(experts))
    return view


def prove_head(
    vocabulary: int, has_bias: bool, transform: LogitTransform, device: torch.device, routes: Routes, dtype: torch.dtype
) -> None:
    """Prove both forms of the chunked head, the weighted sum and the tokens' own losses, against `F.cross_entropy`."""
    with torch.device("meta"):
        layer = nn.Linear(_HEAD_WIDTH, vocabulary, has_bias)
    module_copy, head = ModuleCopy(layer, {}, device), ChunkedHead(transform, most_rows=_HEAD_CHUNK)
    inputs = 2 * random_values(_TOKENS, _HEAD_WIDTH, device=device)
    tokens = torch.linspace(0, vocabulary - 1, _TOKENS, device=device, dtype=torch.float64).long()
    shares = 0.5 + torch.arange(_TOKENS, device=device) % 3

    def plain(hidden: Tensor) -> Tensor:
        logits = F.linear(hidden, layer.weight, layer.bias).float() * transform.scale
        if transform.softcap is not None:
            logits = transform.softcap * torch.tanh(logits / transform.softcap)
        return F.cross_entropy(logits, tokens, reduction="none")

    def summed(hidden: Tensor) -> Tensor:
        return head.summed_loss(hidden, layer.weight, layer.bias, tokens, shares)

    def each(hidden: Tensor) -> Tensor:
        return head.token_losses(hidden, layer.weight, layer.bias, tokens)

    _prove_against(lambda hidden: (plain(hidden) * shares).sum(), summed, module_copy, inputs, routes, dtype)
    _prove_against(plain, each, module_copy, inputs, routes, dtype)
