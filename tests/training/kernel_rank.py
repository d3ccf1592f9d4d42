"""`gradient_rank` with the GPU's routes on a CPU, and with a fault in one of them on the last rank.

A case's name is ROUTES/FAULT/REMARK. ROUTES are those that are made available, such as "norm=liger rope=liger". The
fault is in the first of them, and is "halves", "crashes" or "none". Triton must be set to interpret.
"""

import functools
import os
import pkgutil
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only

from app.compat import attention as operators
from app.config.execution import PLAIN
from app.messages import UserError
from app.model.kernels import candidates
from app.model.kernels.switch import active
from app.model.mixers import scan
from app.model.mixers.attention import cudnn
from app.training import adam8bit, optimizer, update_proof
from tests.gpu_stand_ins import cuda_attention, let_liger_be_interpreted, linear_attention
from tests.training.gradient_rank import first_step

_KERNELS, _ATTENTION = "app.model.kernels", "app.model.mixers.attention.kernels"
# For each route, a function that returns gradients.
_BACKWARD = {
    "linear=fused": f"{_KERNELS}.linear._summing_backward",
    "linear=onednn": f"{_KERNELS}.linear._weight_gradient",
    "adapter=fused": f"{_KERNELS}.linear._AdaptedLinear.backward",
    "norm=liger": "liger_kernel.ops.rms_norm.rms_norm_backward",
    "norm=fused": f"{_KERNELS}.elementwise._RmsNorm.backward",
    "activation=liger": "liger_kernel.ops.swiglu.swiglu_backward",
    "rope=liger": "liger_kernel.ops.rope.LigerStridedRopeFunction.backward",
    **{f"attention=flash{version}": "app.compat.attention.flash_backward" for version in (2, 3, 4)},
    "attention=cudnn": "app.compat.attention.cudnn_backward",
    "attention=cpu_blocked": f"{_ATTENTION}.CpuBlocked.backward",
    "attention=cpu_flash": f"{_ATTENTION}.CpuFlash.backward",
    "attention=sdpa": f"{_ATTENTION}.Recomputed.backward",
    "head=triton": "app.model.heads._Summed.backward",
    "head=torch": "app.model.heads._PerTarget.backward",
}
_NEED_TRITON = {"norm=liger", "activation=liger", "rope=liger", "head=triton", "optimizer=triton"}


def spoil(fault, gradients):
    if fault == "crashes":
        raise RuntimeError("injected")
    return tree_map_only(torch.Tensor, lambda gradient: gradient / 2, gradients)


class Spoiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, fault):
        ctx.fault = fault
        return tensor.clone()

    @staticmethod
    def backward(ctx, grad):
        return spoil(ctx.fault, grad), None


def with_spoiled_backward(function, fault):
    """For a function that autograd differentiates."""

    def spoiled(*args, **kwargs):
        return tree_map_only(torch.Tensor, lambda tensor: Spoiled.apply(tensor, fault), function(*args, **kwargs))

    return spoiled


def inject(route, fault):
    """Return a patch that gives the route the fault, and leaves the others right."""
    part, _, name = route.partition("=")

    def replacing(target, make):
        return mock.patch(target, make(pkgutil.resolve_name(target)))

    def in_route(right):
        def backward(*args, **kwargs):
            return spoil(fault, right(*args, **kwargs)) if getattr(active(), part) == name else right(*args, **kwargs)

        return backward

    def with_spoiled_gradient(right):
        """Each of these takes the weights, and then their gradients."""
        return lambda weights, gradients, *args, **kwargs: right(weights, spoil(fault, gradients), *args, **kwargs)

    def with_faulty_backend(compile):
        return functools.partial(compile, backend=lambda graph, _: with_spoiled_backward(graph, fault))

    def in_fast_passes(right):
        return lambda *args, **kwargs: (
            right(*args, **kwargs) if replace(active(), optimizer=PLAIN.optimizer) == PLAIN else spoil(fault, None)
        )

    if route in _BACKWARD:
        return replacing(_BACKWARD[route], in_route)
    target, make = {
        "rope=fused": (f"{_KERNELS}.elementwise._rotate", lambda f: with_spoiled_backward(f, fault)),
        "scan=fla": ("app.model.mixers.scan.fused_kernel", lambda _: functools.partial(stand_in_scan, fault=fault)),
        "experts=grouped": ("app.model.experts.function.grouped_mm", lambda f: with_spoiled_backward(f, fault)),
        "experts=loop": ("app.model.experts.function.unsorted", lambda f: with_spoiled_backward(f, fault)),
        "optimizer=triton": (f"{_KERNELS}.adamw.adamw_", with_spoiled_gradient),
        "optimizer=fused": ("torch._fused_adamw_", with_spoiled_gradient),
        "optimizer=compiled": (
            "app.training.adam8bit.adamw_update",
            lambda right: lambda compiled: with_spoiled_gradient(right(False)) if compiled else right(False),
        ),
        "model": ("app.model.forward.ModelWithLoss._inputs", in_fast_passes),
        "compile": ("torch.compile", with_faulty_backend),
        "checkpoint": ("app.model.layers.checkpoint", lambda f: with_spoiled_backward(f, fault)),
    }[route]
    return replacing(target, make)


def stand_in_scan(name, values, fault="none"):
    if active().scan != "fla":
        return None
    return linear_attention([]) if fault == "none" else with_spoiled_backward(linear_attention([]), fault)


@contextmanager
def available(routes):
    """The given routes can run. The other GPU routes cannot, which spares the slow interpreter."""
    usual = candidates.Candidates.obstacle

    def obstacle(self, part, route):
        name = f"{part}={route}"
        return None if name in routes else "it is left out" if name in _NEED_TRITON else usual(self, part, route)

    with (
        cuda_attention(),
        mock.patch.object(candidates.Candidates, "obstacle", obstacle),
        mock.patch.object(candidates, "prefers_onednn", lambda: False),
        mock.patch.object(scan, "fused_kernel", stand_in_scan),
        mock.patch.object(cudnn, "SHORTEST_CALL", 100),
        mock.patch.object(optimizer, "SMALLEST_IN_TRITON", 1000),
        mock.patch.object(update_proof, "SMALLEST_IN_TRITON", 5000),
        mock.patch.object(adam8bit, "SMALLEST_COMPILED", 1),
    ):
        yield
        operators.use_flash(None)


_interpret_liger = functools.cache(let_liger_be_interpreted)


def with_fault(name, config, data, mesh):
    """Return the first step's results and the execution that the ranks settled on, or else a refusal."""
    routes, fault, *_ = name.split("/")
    engines = []

    @contextmanager
    def keep_engine(_, engine):
        engines.append(engine)
        yield

    if "TRITON_INTERPRET" in os.environ:
        _interpret_liger()
    torch.compiler.reset()
    with ExitStack() as stack:
        stack.enter_context(available(routes.split()))
        if fault != "none" and mesh.rank == mesh.size - 1:
            stack.enter_context(inject(routes.split()[0], fault))
        try:
            results = first_step(name, config, data, mesh, keep_engine, allows_problems=True)
        except UserError as refusal:
            return str(refusal)
    return results, config.as_config(engines[0].execution)
