"""torch.compile on meta tensors: Inductor partitions and fuses each graph as for Triton, and generates no code.

This uses Inductor's internals, and is tested with the torch of constraints.txt.
"""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest import mock

import sympy
import torch
from torch._inductor import config, ir, lowering
from torch._inductor.codegen.common import register_backend_for_device
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.dependencies import MemoryDep
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.scheduler import BaseSchedulerNode, ExternKernelSchedulerNode, NopKernelSchedulerNode, Scheduler
from torch._inductor.virtualized import V

from benchmarks.trace.prices import Kernel
from benchmarks.trace.recorder import Recorder

# A kernel that passes over a row longer than this, such as a row of logits, finds it gone from the cache each time.
_CACHED_ROW = 2**14
_H100 = DeviceProperties("cuda", 0, 132, 90, 9, 65536, 2048, 1024, 32)


@dataclass(frozen=True)
class _Schedule:
    """Sizes are expressions in the graph's dynamic dimensions."""

    kernels: list[tuple[str, sympy.Expr]]
    temporary_bytes: sympy.Expr


@contextmanager
def tracing_compiler(recorder: Recorder) -> Iterator[None]:
    """While this lasts, what torch.compile makes reports its kernels to `recorder`."""
    register_backend_for_device("meta", TritonScheduling, PythonWrapperCodegen)
    generate_code = functools.partialmethod(_in_place_of_code, recorder)
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(GraphLowering, "compile_to_module", generate_code))
        stack.enter_context(mock.patch.object(lowering, "unsupported_input_tensor", return_value=False))
        stack.enter_context(mock.patch.object(DeviceProperties, "create", return_value=_H100))
        # Constant folding would replace every meta output with an empty tensor.
        stack.enter_context(config.patch(fx_graph_cache=False, joint_graph_constant_folding=False))
        torch.compiler.reset()
        yield
    torch.compiler.reset()


def _in_place_of_code(graph: GraphLowering, recorder: Recorder) -> SimpleNamespace:
    """What Inductor takes for the module that it has generated."""
    schedule, operators, examples = _schedule(graph), graph.orig_gm, graph.example_inputs
    # A guard may have replaced an input's symbol with another, and the kernels' sizes may use either.
    dynamic = [(at, example.node) for at, example in enumerate(examples) if isinstance(example, torch.SymInt)]
    symbols = {symbol: at for at, node in dynamic for symbol in (node.expr, node._expr)}

    def call(inputs: list[Any]) -> Any:
        sizes = {symbol: inputs[at] for symbol, at in symbols.items()}
        kernels = [Kernel(name, int(moved.subs(sizes))) for name, moved in schedule.kernels]
        with recorder.compiled(kernels, int(schedule.temporary_bytes.subs(sizes))):
            outputs = operators(*inputs)
            recorder.hold(outputs)
        inputs.clear()  # as generated code does, which frees the saved activations
        return outputs

    graph.cache_key = graph.cache_path = ""
    return SimpleNamespace(call=call)


def _schedule(graph: GraphLowering) -> _Schedule:
    graph.init_wrapper_code()
    nodes = [node for node in Scheduler(graph.operations).nodes if not isinstance(node, NopKernelSchedulerNode)]
    # The recorder prices the matrix products, from the graph's own operators.
    fused = [node for node in nodes if not isinstance(node, ExternKernelSchedulerNode)]
    # The recorder also counts what a custom operator allocates.
    own = (node for node in nodes if not isinstance(node.node, ir.FallbackKernel | ir.MultiOutput))
    temporaries = {name for node in own for name in _stored(node)} - set(graph.get_output_names())
    kernels = [(_describe(node), _bytes_moved(node)) for node in fused]
    return _Schedule(kernels, sympy.Add(*map(_buffer_bytes, temporaries)))


def _stored(node: BaseSchedulerNode) -> set[str]:
    """The buffers that a kernel writes to memory, because something outside it uses them."""
    inside = set(node.get_nodes())
    return {buffer.get_name() for buffer in node.get_outputs() if any(u.node not in inside for u in buffer.users)}


def _bytes_moved(node: BaseSchedulerNode) -> sympy.Expr:
    stored, own = _stored(node), node.get_buffer_names()
    long_rows = any(V.graph.sizevars.optimization_hint(part.group[1][1]) > _CACHED_ROW for part in node.get_nodes())
    accesses = {}
    for part in node.get_nodes():
        points = sympy.Mul(*part.group[1])
        reads = [read for read in part.read_writes.reads if isinstance(read, MemoryDep) and read.name not in own]
        for read in reads:
            key = (read.name, part if long_rows else None)
            accesses[key] = sympy.Min(read.get_numel(), points) * V.graph.get_dtype(read.name).itemsize
        for name in stored & set(part.get_buffer_names()):
            accesses[name] = sympy.Min(V.graph.get_numel(name), points) * V.graph.get_dtype(name).itemsize
    return sympy.Add(*accesses.values())


def _buffer_bytes(name: str) -> sympy.Expr:
    return V.graph.get_numel(name) * V.graph.get_dtype(name).itemsize


def _describe(node: BaseSchedulerNode) -> str:
    origins = [origin for part in node.get_nodes() for origin in part.node.get_origins()]
    operators = {getattr(origin.target, "_opname", "") for origin in origins}
    operators -= {"", "view", "permute", "expand", "unsqueeze", "convert_element_type"}
    return f"fused {' '.join(sorted(operators))}"
