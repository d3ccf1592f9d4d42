"""From a selected row to tokenized records: the path that stored data and streams share."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from app.config import DatasetConfig
from app.data.issues import DataIssue, IssueCounts
from app.data.record import BadRecord
from app.data.row_tokenizer import RowTokenizer
from app.data.sources.rows import Row
from app.data.sources.selection import RowSelector
from app.data.sources.transform import RowTransform
from app.data.store.chunk import Chunk, Entry, arrays_of
from app.data.tokenize.documents import Ids, plain_sample
from app.data.tokenize.overlong import TooLong
from app.messages import UserError


class NumberedRow(NamedTuple):
    source_index: int
    split_index: int
    file: int
    row: Row


class EntryMaker:
    """For one source, whose files are `names`."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, config: DatasetConfig, stop_ids: Collection[int], names: Sequence[str]
    ) -> None:
        self.selector = RowSelector(config, names)
        self._transform = RowTransform(config.transform)
        self._tokenize = RowTokenizer(tokenizer, config, stop_ids)
        self._names = names

    def chunk(self, rows: Sequence[NumberedRow]) -> Chunk:
        chunk = Chunk()
        chunk.arrays = arrays_of([entry for row in rows for entry in self.entries(row, chunk)])
        return chunk

    def entries(self, numbered: NumberedRow, report: Chunk) -> list[Entry]:
        """What is left out, and the stop tokens that are trained, are added to `report`."""
        source_index, split_index, file, row = numbered
        origin, counts = self.selector.origin(file, row), report.issue_counts
        try:
            results = [self._tokenize(fields) for fields in self._transform(row.fields())]
        except TooLong as error:
            raise UserError(f"{origin}: {error}.") from None
        except BadRecord as error:
            self.selector.reject(file, row, error, counts)
            return []
        if row.doubt is not None:
            counts.add(row.doubt.name, 1, origin)
        if not results:
            counts.add(DataIssue.TRANSFORMED_AWAY.name, 1, origin)

        entries = []
        for number, result in enumerate(results):
            for issue, count in result.issues.items():
                counts.add(issue.name, count, origin)
            if result.needed_length:
                counts.add_needed_lengths(result.needed_length)
            if result.samples:
                report.stop_ids |= result.stop_ids
                records = [[sample] for sample in result.samples] if result.pieces else [result.samples]
                entries += [Entry(samples, source_index, split_index, file, row.line, number) for samples in records]
        return entries

    def concatenated(self, ids: Ids, first: Entry, counts: IssueCounts) -> Entry | None:
        """A row of concatenated documents, which has the origin of the one that it begins in."""
        if len(ids) < 2:
            counts.add(DataIssue.LONE_TOKEN.name, 1, f"{self._names[first.file]}:{first.line}")
            return None
        return replace(first, samples=[plain_sample(ids)])
