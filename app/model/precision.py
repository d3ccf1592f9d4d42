"""In mixed precision the model computes on bf16 working weights, over fp32 masters and fp32 gradient sums."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch
from torch import Tensor, nn

from app.compat.operators import version

_masters: dict[tuple[torch.UntypedStorage, int], nn.Parameter] = {}


def autocast(device: torch.device, bf16: bool) -> AbstractContextManager[object]:
    """Turn autocast on or off. The meta device, on which a step can be traced, has no autocast."""
    if not torch.amp.is_autocast_available(device.type):
        return nullcontext()
    return torch.autocast(device.type, torch.bfloat16, enabled=bf16)


def master_of(copy: Tensor) -> nn.Parameter:
    """Return a working copy's master, inside `in_place`. An operator knows the copy only by its memory."""
    return _masters[_place(copy)]


def _place(tensor: Tensor) -> tuple[torch.UntypedStorage, int]:
    return tensor.untyped_storage(), int(tensor.storage_offset())


class WorkingWeights:
    """This class does for an unsharded model what FSDP's mixed precision does for a sharded one.

    The model's parameters are the masters, which the optimizer, the checkpoints and the export see. Only inside
    `in_place` do the working copies stand in for them. In fp32, a copy shares its master's memory.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype, on_gradient: Callable[[nn.Parameter], None]) -> None:
        """`on_gradient` is called with a master each time a backward pass has added to its gradient."""
        self._on_gradient = on_gradient
        self._copies: dict[nn.Parameter, nn.Parameter] = {}
        self._written_at: dict[nn.Parameter, int] = {}  # the master's version when its update wrote the copy
        for master in model.parameters():
            if master.requires_grad:
                self._copies[master] = copy = nn.Parameter(master.detach().to(dtype))
                copy.register_post_accumulate_grad_hook(functools.partial(self._add_gradient, master))
        self._slots = [
            (module, name, master)
            for module in model.modules()
            for name, master in module.named_parameters(recurse=False, remove_duplicate=False)
            if master in self._copies
        ]

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Swap in the working copies. Entering casts the masters, so enter once for all of a step's micro-batches."""
        with torch.no_grad():
            for master, copy in self._copies.items():
                copy.grad = None  # a pass that failed may have left one
                if copy.dtype is master.dtype:
                    copy.data = master.data
                elif self._written_at.get(master) != version(master):
                    copy.copy_(master)
        masters = {_place(copy): master for master, copy in self._copies.items()}
        _masters.update(masters)
        for module, name, master in self._slots:
            setattr(module, name, self._copies[master])
        try:
            yield
        finally:
            for module, name, master in self._slots:
                setattr(module, name, master)
            for place in masters:
                del _masters[place]

    def copy_to_write(self, master: nn.Parameter) -> Tensor | None:
        """Return the bf16 copy, which the caller must write whenever it updates the master. It is then not cast."""
        copy = self._copies[master]
        self._written_at[master] = version(master)
        return None if copy.dtype is master.dtype else copy.detach()

    def _add_gradient(self, master: nn.Parameter, copy: Tensor) -> None:
        """Move the copy's gradient to its master. The copy has none if a fused matmul has added it there already."""
        gradient, copy.grad = copy.grad, None
        if gradient is not None:
            master.grad = gradient.to(master.dtype) if master.grad is None else master.grad.add_(gradient)
        if master.grad is not None:
            self._on_gradient(master)


class Fp32Pass:
    """A bf16 model computes in fp32 for the start-up check, which could not otherwise tell a fault from rounding.

    The weights are widened a unit at a time, after FSDP has gathered them. A unit is a layer, or its experts.
    """

    def __init__(self, model: nn.Module, units: Sequence[nn.Module]) -> None:
        self.active = False
        self._model, self._units = model, units

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for unit in self._units:
                own = hooks.enter_context(ExitStack())
                widen = functools.partial(_widen_layer, own, self._own_modules(unit))
                hooks.enter_context(unit.register_forward_pre_hook(widen))
                hooks.enter_context(unit.register_forward_hook(functools.partial(_restore_layer, own), prepend=True))
            for table in self._tables():
                hooks.enter_context(table.register_forward_hook(lambda _, __, rows: rows.float()))
            self.active = True
            try:
                yield
            finally:
                self.active = False

    def outside_layers(self) -> AbstractContextManager[object]:
        if not self.active:
            return nullcontext()
        tables = self._tables()
        return _widened([module for module in self._own_modules(self._model) if module not in tables])

    def _own_modules(self, outer: nn.Module) -> list[nn.Module]:
        modules = set(outer.modules())
        inner = {module for unit in self._units if unit is not outer and unit in modules for module in unit.modules()}
        return [module for module in outer.modules() if module not in inner]

    def _tables(self) -> list[nn.Module]:
        """Return the embedding tables, of which only the output is widened, since they are large.

        A table with a token adapter is left out, because peft reads its weight directly.
        """
        modules = self._model.named_modules()
        return [m for name, m in modules if isinstance(m, nn.Embedding) and "token_adapter" not in name]


def _widen_layer(stack: ExitStack, modules: Sequence[nn.Module], *_: object) -> None:
    stack.enter_context(_widened(modules))


def _restore_layer(stack: ExitStack, *_: object) -> None:
    stack.close()


@contextmanager
def _widened(modules: Sequence[nn.Module]) -> Iterator[None]:
    slots = [
        (m, name, p) for m in modules for name, p in m.named_parameters(recurse=False) if p.dtype is torch.bfloat16
    ]
    copies = {p: nn.Parameter(p.detach().float(), requires_grad=False) for p in {p for *_, p in slots}}
    for module, name, parameter in slots:
        setattr(module, name, copies[parameter])
    try:
        yield
    finally:
        for module, name, parameter in slots:
            setattr(module, name, parameter)
