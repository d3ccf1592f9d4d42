"""Carries Python objects from a custom operator's forward pass to its backward pass.

An operator takes and returns only tensors and constants. So it returns a ticket, a tensor of one element, which
autograd saves like any other. What the ticket stands for lives as long as the ticket's memory does, and is thus dropped
and made again by activation checkpointing.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

_held: weakref.WeakKeyDictionary[torch.UntypedStorage, Any] = weakref.WeakKeyDictionary()


def blank_ticket(beside: Tensor) -> Tensor:
    """Return what an operator's fake function gives for a ticket."""
    return beside.new_empty(1, dtype=torch.uint8)


def issue_ticket(beside: Tensor, contents: object) -> Tensor:
    ticket = blank_ticket(beside)
    _held[ticket.untyped_storage()] = contents
    return ticket


def redeem(ticket: Tensor) -> Any:
    return _held[ticket.untyped_storage()]
