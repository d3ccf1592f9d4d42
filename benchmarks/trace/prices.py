"""What a kernel costs on an H100. These prices are fixed, so that estimates of different commits compare."""

from dataclasses import dataclass
from enum import Enum

BYTES_PER_SECOND = 2.6e12
MATMUL_FLOPS = 680e12
ATTENTION_FLOPS = MATMUL_FLOPS / 2  # FlashAttention 2, which `varlen_attn` runs, was not written for this card
LAUNCH_SECONDS = 2e-6


class Kind(Enum):
    matmul = "matrix products"
    attention = "attention"
    other = "other kernels"


@dataclass(frozen=True)
class Kernel:
    name: str
    bytes: int
    """Read and written."""
    kind: Kind = Kind.other
    flops: int = 0

    @property
    def seconds(self) -> float:
        """The launch, and the slower of the memory and the arithmetic. Kernels do not overlap."""
        rate = ATTENTION_FLOPS if self.kind is Kind.attention else MATMUL_FLOPS
        return LAUNCH_SECONDS + max(self.bytes / BYTES_PER_SECOND, self.flops / rate)
