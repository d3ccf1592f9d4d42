import pytest

from benchmarks.trace.__main__ import estimate, make_job
from benchmarks.trace.prices import Kind
from benchmarks.workloads import Workload, short_chat

SHAPE = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 512}
SHAPE |= {"hidden_size": 256, "intermediate_size": 512}


def total(found, kind, field):
    return sum(getattr(kernel, field) for kernel in found.kernels if kernel.kind is kind)


@pytest.mark.long
def test_the_cuda_path_multiplies_what_is_needed_and_compiling_moves_fewer_bytes(tmp_path):
    """The needed arithmetic comes from a formula, and the traced from the operators that ran."""
    job = make_job(tmp_path, SHAPE, Workload(4, short_chat))
    eager, compiled = (estimate(job, compile=value) for value in (False, True))
    for found in (eager, compiled):
        # FlashAttention's backward pass computes the scores again: seven products where six are needed.
        traced = total(found, Kind.matmul, "flops") + total(found, Kind.attention, "flops") * 6 / 7
        assert traced == pytest.approx(found.flops, rel=0.02)
    assert total(compiled, Kind.other, "bytes") < total(eager, Kind.other, "bytes") / 2
