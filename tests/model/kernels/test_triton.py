"""The Triton kernels without a GPU: run in the interpreter, and built for an A100 and an H100."""

import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from app.config.execution import Routes
from app.model.kernels import elementwise
from app.model.kernels.stage import swap_in_kernels
from app.model.kernels.switch import using
from tests.helpers import ROOT, environment, tiny_model

triton = pytest.importorskip("triton")

SMALLEST_SHARED_MEMORY = 101_376  # of a consumer card


@pytest.mark.long
def test_the_kernels_are_right_in_the_interpreter():
    """Triton decides at import whether it interprets, so this takes a process of its own."""
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("interpreted.py")]
    result = subprocess.run(command, cwd=ROOT, env=environment(TRITON_INTERPRET="1"), capture_output=True, text=True)
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout + result.stderr


def launches_of(work):
    """Return each launch's kernel, its arguments by name, and its options."""
    found = []

    def launch(kernel, *args, grid, warmup, **named):
        arguments = dict(zip(kernel.arg_names, args, strict=False)) | named
        options = {key: arguments.pop(key) for key in list(arguments) if key not in kernel.arg_names}
        found.append((kernel, arguments, options))

    with mock.patch.object(triton.runtime.jit.JITFunction, "run", launch):
        work()
    return found


def build(kernel, arguments, options, capability):
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    constants = {
        p.name: arguments.get(p.name, p.default) for p in kernel.params if p.is_constexpr or arguments[p.name] is None
    }
    signature = {name: "constexpr" if name in constants else mangle_type(arguments[name]) for name in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature, constants)
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)


def own_kernels():
    from app.model.kernels.adamw import adamw_
    from app.model.kernels.cross_entropy import cross_entropy_

    with torch.device("meta"):
        logits, tokens, weight = torch.empty(4, 151_936, dtype=torch.bfloat16), torch.empty(4).long(), torch.empty(9)
        cross_entropy_(logits, tokens, None, 1.0, None, gradient=True)
        cross_entropy_(logits, tokens, torch.empty(4), 0.5, 30.0, gradient=True)
        cross_entropy_(logits.float(), tokens, None, 1.0, None, gradient=False)
        settings = {"lr": 1, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0}
        for copy in (weight.bfloat16(), None):
            adamw_(weight, weight, (weight, weight), copy, 1, 1.0, settings)


def ligers_kernels():
    """At Qwen3-1.7B's sizes, through Spanloom's own calls."""
    sizes = {"hidden_size": 2048, "intermediate_size": 6144, "head_dim": 128, "num_hidden_layers": 1}
    for family in ("qwen3", "gemma2"):
        with torch.device("meta"):
            model = tiny_model(family, **sizes, num_attention_heads=16, num_key_value_heads=8).bfloat16()
            swap_in_kernels(model, ["norm", "activation"])
            [layer], hidden = model.model.layers, torch.empty(1, 4096, 2048, dtype=torch.bfloat16, requires_grad=True)
            heads, table = hidden.view(1, 4096, 16, 128), torch.empty(1, 4096, 128, dtype=torch.bfloat16)
        with using(Routes(norm="liger", activation="liger", rope="liger")):
            outputs = [layer.mlp(layer.input_layernorm(hidden))]
            if family == "qwen3":
                query = layer.self_attn.q_norm(heads).transpose(1, 2)
                outputs += elementwise.fused_rope(print)(query, query[:, :8], table, table)
            sum(output.sum() for output in outputs).backward()


@pytest.mark.long
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(("work", "count"), [(own_kernels, 5), (ligers_kernels, 12)])
def test_the_kernels_build_for_a_gpu(work, count, capability):
    launches = launches_of(work)
    assert len(launches) == count
    for launch in launches:
        built = build(*launch, capability)
        assert built.asm["cubin"] and built.metadata.shared <= SMALLEST_SHARED_MEMORY
