"""Fused attention kernels, with the forward and backward passes as separate calls."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import AuxRequest, varlen_attn

# torch 2.13 wants to be told about grouped KV heads. 2.11 has no such argument, and takes them as they are.
_GQA: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}

# These take [1, heads, tokens, dim]. The first also returns the log-sum-exp, which the second needs.
cpu_flash_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
cpu_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
softmax_backward = torch.ops.aten._softmax_backward_data

Offsets = tuple[Tensor, Tensor, int, int]
"""`cu_seq_q`, `cu_seq_k`, `max_q` and `max_k`."""


def varlen_forward(
    query: Tensor, key: Tensor, value: Tensor, offsets: Offsets, scale: float, window: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """The output, which autograd can differentiate, and the log-sum-exp."""
    aux = AuxRequest(lse=True)
    output, lse = varlen_attn(query, key, value, *offsets, return_aux=aux, scale=scale, window_size=window, **_GQA)
    return output, lse


def varlen_backward(
    grad: Tensor, saved: tuple[Tensor, ...], offsets: Offsets, scale: float, window: tuple[int, int]
) -> tuple[Tensor, Tensor, Tensor]:
    """`saved` is the query, key, value, output and log-sum-exp. This is the call that `varlen_attn` itself makes."""
    no_dropout = torch.zeros(2, dtype=torch.uint64, device=grad.device)
    causal = window == (-1, 0)
    return torch.ops.torch_attn._varlen_attn_backward(grad, *saved, *offsets, causal, no_dropout, scale, list(window))


def efficient_varlen(query: Tensor, key: Tensor, value: Tensor, offsets: Offsets, scale: float, causal: bool) -> Tensor:
    """SDPA's memory-efficient kernel, as torch calls it for jagged tensors. Autograd can differentiate it."""
    mask = 2 if causal else 0  # 2 aligns the diagonal to the bottom right
    batched = (tensor.contiguous()[None] for tensor in (query, key, value))
    return torch.ops.aten._efficient_attention_forward(*batched, None, *offsets, 0.0, mask, True, scale=scale)[0][0]
