"""Records the kernels and the live memory of operators on meta tensors, which take Spanloom's CUDA path."""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._library.custom_ops import OPDEFS
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from app.model.kernels.candidates import is_installed
from benchmarks.trace.prices import Kernel, Kind

aten = torch.ops.aten
_MATMULS = {aten.mm, aten.addmm, aten.addmm_, aten.bmm}
_ATTENTION = {aten._flash_attention_forward, aten._flash_attention_backward}
_NO_KERNEL = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_NO_KERNEL |= {aten._unsafe_view, aten.lift_fresh}
# These read only as much of their first argument as they write.
_GATHERS = {aten.index_select, aten.embedding, aten.gather, aten.index}
# These change only as much of their first argument as their last one holds.
_SCATTERS = {aten.index_add_, aten.index_put_, aten.scatter_}
# These do not read their first argument.
_FILLS = {aten.copy_, aten.zero_, aten.fill_, aten.zeros_like, aten.ones_like, aten.new_zeros, aten.new_full}
# A Triton kernel reads or writes each of its tensors once, apart from these arguments.
_TRITON_PASSES = {
    "_rms_norm_forward_kernel": {},
    "_rms_norm_backward_kernel": {},
    "_block_rms_norm_forward_kernel": {},
    "_block_rms_norm_backward_kernel": {},
    "_swiglu_forward_kernel": {},
    "_swiglu_backward_kernel": {"a_ptr": 2, "b_ptr": 2},
    "_triton_rope_strided": {},
    "cross_entropy_kernel": {"logits": 3},
    "adamw_kernel": {"weights": 2, "first_moments": 2, "second_moments": 2},
}


def _size(tensor: Tensor) -> int:
    """An expanded tensor counts as what it was expanded from."""
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())


def _on_device(values: object) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor) and value.is_meta]


def operator_body(operator: OpOverload) -> Callable[..., Any] | None:
    """Return the Python function of one of Spanloom's operators. On meta tensors torch would run only its fake."""
    return OPDEFS[operator.name()]._init_fn if operator.namespace == "spanloom" else None


class Recorder(TorchDispatchMode):
    """An eager operator or a Triton launch is one kernel. A compiled graph reports its own through `compiled`."""

    def __init__(self) -> None:
        super().__init__()
        self.kernels: list[Kernel] = []
        self.peak_bytes = self._live_bytes = 0
        self._live: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._uploaded: weakref.WeakKeyDictionary[torch.UntypedStorage, Tensor] = weakref.WeakKeyDictionary()
        self._in_graph = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def restart(self) -> None:
        """Forget the kernels and the peak so far."""
        self.kernels, self.peak_bytes = [], self._live_bytes

    def hold(self, tensors: object) -> None:
        """Count these tensors' memory until they are freed."""
        for storage in (tensor.untyped_storage() for tensor in _on_device(tensors)):
            if storage not in self._live:
                self._live.add(storage)
                self._change_memory(storage.nbytes())
                weakref.finalize(storage, self._change_memory, -storage.nbytes())

    @contextmanager
    def compiled(self, fused: Sequence[Kernel], temporary_bytes: int) -> Iterator[None]:
        """Around a graph's operators. Only its matrix products run as they are; `fused` replaces the rest."""
        self.kernels += fused
        self._in_graph = True
        self._change_memory(temporary_bytes)
        yield
        self._change_memory(-temporary_bytes)
        self._in_graph = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record operators and Triton's launches, none of which computes anything."""
        with ExitStack() as stack:
            if is_installed("triton"):
                launch = functools.partialmethod(lambda kernel, *args, **named: self._launch(kernel, args, named))
                stack.enter_context(mock.patch("triton.runtime.jit.JITFunction.run", launch))
            # torch would refuse the fused optimizer for meta tensors.
            stack.enter_context(mock.patch("torch.optim.adam._device_dtype_check_for_fused"))
            stack.enter_context(self)
            yield

    def _launch(self, kernel: Any, args: tuple[Any, ...], named: dict[str, Any]) -> None:
        passes, arguments = _TRITON_PASSES[kernel.__name__], dict(zip(kernel.arg_names, args, strict=False)) | named
        sizes = {name: _size(value) for name, value in arguments.items() if isinstance(value, Tensor)}
        self.kernels.append(Kernel(kernel.__name__, sum(passes.get(name, 1) * sizes[name] for name in sizes)))

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (body := operator_body(func)) is not None:
            with self, mock.patch.object(self, "_in_graph", False):
                return body(*args, **kwargs)
        with self:  # inside an operator's body, `linear` and its like arrive whole
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if func is aten._to_copy.default and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            # The step's metrics or an offloaded activation, which have no values here.
            return torch.zeros((), dtype=args[0].dtype).expand(args[0].shape)
        result = func(*args, **kwargs)
        if func is aten._to_copy.default and args[0].is_cpu and result.is_meta:
            self._uploaded[result.untyped_storage()] = args[0]
        if not self._in_graph:
            self.hold(result)
        inputs, outputs = _on_device([args, {k: v for k, v in kwargs.items() if k != "out"}]), _on_device(result)
        launches = not func.is_view and func.overloadpacket not in _NO_KERNEL and (inputs or outputs)
        if launches and (func.overloadpacket in _MATMULS or not self._in_graph):
            self.kernels += self._kernels(func, args, inputs, outputs)
        return result

    def _kernels(self, func: OpOverload, args: Any, inputs: list[Tensor], outputs: list[Tensor]) -> list[Kernel]:
        name, operator = func.overloadpacket.__name__, func.overloadpacket
        read, written = sum(map(_size, inputs)), sum(map(_size, outputs))
        if operator in _MATMULS:
            return [Kernel(name, read + written, Kind.matmul, 2 * outputs[0].numel() * inputs[-1].shape[-2])]
        if operator in _ATTENTION:
            return self._attention(name, inputs, read + written)
        if operator in _GATHERS:
            read += written - _size(inputs[0])
        elif operator in _SCATTERS:
            read, written = 2 * _size(inputs[-1]), _size(inputs[-1])
        elif operator in _FILLS:
            read -= _size(inputs[0])
        elif not outputs:  # a list of tensors that are changed in place, such as by the optimizer
            changed = [value for value, spec in zip(args, func._schema.arguments, strict=False) if spec.is_write]
            written = sum(map(_size, _on_device(changed)))
        return [Kernel(name, read + written)]

    def _attention(self, name: str, inputs: list[Tensor], moved: int) -> list[Kernel]:
        """Causal. The backward pass takes five products to the forward pass's two, and sums dQ in fp32."""
        offsets = [tensor for tensor in inputs if tensor.dtype is torch.int32]
        queries, keys = (self._uploaded[tensor.untyped_storage()].diff().long() for tensor in offsets)
        pairs = int((queries * keys - queries * (queries - 1) // 2).sum())
        product = 2 * pairs * inputs[0].shape[1] * inputs[0].shape[2]
        if "backward" not in name:
            return [Kernel(name, moved, Kind.attention, 2 * product)]
        query = _size(inputs[0])
        # Around the main kernel: the row sums of dO * O, the rounding of dQ, and the sums over grouped heads.
        around = [Kernel(f"{name} (around)", share * query, Kind.attention) for share in (4, 3, 2, 2)]
        return [Kernel(name, moved, Kind.attention, 5 * product), *around]

    def _change_memory(self, change: int) -> None:
        self._live_bytes += change
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)
