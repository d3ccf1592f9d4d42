"""`collator=packed` makes flat rows of exactly `max_tokens`, each holding several isolated samples."""

from app.batching.balance import fitting_groups, joined_rows
from app.batching.collators.base import Assignment, Collator, MicroBatches
from app.batching.packing import pack
from app.batching.prefix_tree import Ints
from app.batching.sampler import Step
from app.config import Layout


class Packed(Collator):
    layout = Layout.packed

    def assign(self, step: Step) -> Assignment:
        share = self.config.share_prefixes
        if step.corpus.group_size > 1:  # a group may fit a row only with its prompt shared
            return Assignment(self.deal(step, self._rows(step, share)), share)
        packed_ahead = step.row_tokens == self.config.budget
        rows: MicroBatches = step.rows if packed_ahead else self._rows(step, share_prefixes=False)
        # All rows have the same length, so prefix sharing pays only if it saves a whole row.
        if share and len(fewer := self._rows(step, share_prefixes=True)) < len(rows):
            return Assignment(self.deal(step, fewer), share_prefixes=True)
        return Assignment(self.deal(step, rows), share_prefixes=False)

    def slots(self, lengths: Ints) -> list[int]:
        padding = self.config.budget - int(lengths.sum())
        return [*lengths.tolist(), padding] if padding > 0 else lengths.tolist()

    def _rows(self, step: Step, share_prefixes: bool) -> list[list[int]]:
        groups = fitting_groups(self.prefix_order(step, share_prefixes), self.config.budget)
        return joined_rows(groups, pack([group.tokens for group in groups], self.config.budget))
