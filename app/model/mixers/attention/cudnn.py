"""This module runs cuDNN's attention on long segments that see only their own keys.

cuDNN builds a plan for each combination of a call's tokens, its number of segments and its longest segment. Each of the
three is therefore rounded up to one of a few values, so that a run soon has every plan that it needs.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from app.arithmetic import round_up
from app.batching.attention_plan import Call
from app.compat import attention as operators
from app.compat.attention import Offsets
from app.model.mixers.attention.kernels import Gradients

WIDEST_HEAD = 128
SHORTEST_CALL = 1024
"""If every segment is shorter than this, attention is too small a part of the step to repay the cost of padding."""
_MOST_WORKSPACE = 16  # times the tokens. cuDNN's workspace has room for every segment at the longest one's length.


def _power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def padded_sizes(call: Call) -> tuple[int, int, int]:
    """Return the call's token count, segment count and longest segment, each rounded up for cuDNN."""
    tokens = round_up(call.query_count, _power_of_two(call.query_count) // 4)
    return tokens, _power_of_two(len(call.cu_queries) - 1), min(_power_of_two(call.max_queries), tokens)


def suits_cudnn(call: Call) -> bool:
    if call.max_queries < SHORTEST_CALL:
        return False
    tokens, segments, longest = padded_sizes(call)
    return segments * longest <= _MOST_WORKSPACE * tokens


@dataclass(frozen=True)
class Cudnn:
    """A call is padded to `padded_sizes`. The added segments are empty, and the added tokens belong to no segment."""

    block: Call
    scale: float

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v = map(self._padded, (query, key, value))
        output, lse = operators.cudnn_forward(q, k, v, self._offsets(), self.scale)
        return output[: len(query)], lse

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> Gradients:
        saved = *map(self._padded, (query, key, value, output)), lse
        found = operators.cudnn_backward(self._padded(grad), saved, self._offsets(), self.scale)
        return Gradients(*(gradient[: len(query)] for gradient in found))

    def _padded(self, tensor: Tensor) -> Tensor:
        missing = padded_sizes(self.block)[0] - len(tensor)
        return F.pad(tensor, (0, 0, 0, 0, 0, missing)).contiguous() if missing else tensor.contiguous()

    def _offsets(self) -> Offsets:
        _, segments, longest = padded_sizes(self.block)
        own = self.block.cu_queries
        offsets = torch.cat([own, own[-1:].expand(segments + 1 - len(own))])
        return offsets, offsets, longest, longest
