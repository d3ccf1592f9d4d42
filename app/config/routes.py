"""The routes: for each part of a step, the implementations that Spanloom can run it with."""

from dataclasses import dataclass, fields


@dataclass(frozen=True)
class Routes:
    """One route for each part. The defaults are the plainest, which `train.kernels=false` takes.

    The parts are proved in this order, each together with the routes that were settled before it.
    """

    linear: str = "stock"
    adapter: str = "stock"
    norm: str = "stock"
    activation: str = "stock"
    rope: str = "stock"
    attention: str = "sdpa"
    scan: str = "torch"
    experts: str = "loop"
    head: str = "torch"
    optimizer: str = "torch"


PLAIN = Routes()
PARTS = tuple(part.name for part in fields(Routes))

ROUTES = {
    "linear": ("onednn", "fused", "stock"),
    "adapter": ("fused", "stock"),
    "norm": ("liger", "fused", "stock"),
    "activation": ("liger", "stock"),
    "rope": ("liger", "fused", "stock"),
    "attention": ("flex", "flash3", "flash4", "cudnn", "flash2", "cpu_blocked", "cpu_flash", "sdpa"),
    "scan": ("fla", "stock", "torch"),
    "experts": ("grouped", "loop"),
    "head": ("triton", "torch"),
    "optimizer": ("triton", "fused", "compiled", "torch"),
}
"""Each part's routes, from the fastest to the plainest."""

ONLY_ON_REQUEST = {("attention", "flex")}
"""Spanloom does not choose these by itself, since they have not been shown to be faster."""
