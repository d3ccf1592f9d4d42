"""A collator that pads each flat row to a multiple of some tokens, as certain kernels want. aligned.yaml selects it."""

from dataclasses import dataclass

from app.batching.collators.thd import Thd
from app.batching.prefix_tree import Ints


@dataclass(frozen=True)
class Aligned(Thd):
    multiple: int = 64

    def slots(self, lengths: Ints) -> list[int]:
        slots = super().slots(lengths)
        padding = -sum(slots) % self.multiple
        return [*slots, padding] if padding else slots
