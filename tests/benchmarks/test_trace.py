import pytest

from benchmarks.jobs import make_job
from benchmarks.trace.__main__ import estimate
from benchmarks.trace.prices import Kind
from benchmarks.workloads import Workload, short_chat

SHAPE = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 512}
SHAPE |= {"hidden_size": 256, "intermediate_size": 512}
UNFUSED = [f"routes.{part}=stock" for part in ("norm", "activation", "rope")]


def total(found, kind, field):
    return sum(getattr(kernel, field) for kernel in found.kernels if kernel.kind is kind)


@pytest.mark.long
@pytest.mark.parametrize("fusing", [["train.compile=true", *UNFUSED], [], ["train.compile=true"]])
def test_the_cuda_path_multiplies_what_is_needed_and_fusing_moves_fewer_bytes(tmp_path, fusing):
    """The needed arithmetic comes from a formula, and the traced from the operators that ran."""
    plain, fused = (estimate(make_job(tmp_path, SHAPE, Workload(4, short_chat), own)) for own in (UNFUSED, fusing))
    for found in (plain, fused):
        # FlashAttention's backward pass computes the scores again: seven products where six are needed.
        traced = total(found, Kind.matmul, "flops") + total(found, Kind.attention, "flops") * 6 / 7
        assert traced == pytest.approx(found.flops, rel=0.02)
    assert total(fused, Kind.other, "bytes") < total(plain, Kind.other, "bytes") / 2
