"""Stored data and streams both use this module to turn a selected row into tokenized records."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from app.config import DatasetConfig
from app.data.images.processor import ImageProcessor
from app.data.images.reader import ImageReader, NoProcessor
from app.data.issues import DataIssue, IssueCounts
from app.data.record import BadRecord, NeedsSetting
from app.data.row_tokenizer import RowTokenizer
from app.data.sample import SampleSpec
from app.data.sources.rows import Row
from app.data.sources.selection import RowSelector
from app.data.sources.transform import RowTransform
from app.data.store.chunk import Chunk, Entry, arrays_of
from app.data.tokenize.documents import Ids, plain_sample
from app.messages import UserError


class NumberedRow(NamedTuple):
    source_index: int
    split_index: int
    file: int
    row: Row


class EntryMaker:
    """An entry maker transforms and tokenizes the rows of one source, whose files are `names`."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        config: DatasetConfig,
        stop_ids: Collection[int],
        names: Sequence[str],
        spec: SampleSpec,
        processor: ImageProcessor | NoProcessor,
    ) -> None:
        self.selector = RowSelector(config, names)
        self._transform = RowTransform(config.transform)
        self._tokenize = RowTokenizer(tokenizer, config, stop_ids, spec, processor, names)
        self._names = names

    def chunk(self, rows: Sequence[NumberedRow]) -> Chunk:
        chunk = Chunk()
        chunk.arrays = arrays_of([entry for row in rows for entry in self.entries(row, chunk)])
        return chunk

    def entries(self, numbered: NumberedRow, report: Chunk) -> list[Entry]:
        """Return one row's records, and add its issues, trained stop tokens and image files to `report`."""
        source_index, split_index, file, row = numbered
        origin, counts = self.selector.origin(file, row), report.issue_counts
        try:
            results = [self._tokenize(fields, file) for fields in self._transform(row.fields())]
        except NeedsSetting as error:
            raise UserError(f"{origin}: {error}.") from None
        except BadRecord as error:
            self.selector.reject(file, row, error, counts)
            return []
        finally:
            if isinstance(images := self._tokenize.images, ImageReader):
                report.image_files += images.finder.take_stamps()
        if row.warning is not None:
            counts.add(row.warning.name, 1, origin)
        if not results:
            counts.add(DataIssue.TRANSFORMED_AWAY.name, 1, origin)

        entries = []
        for number, result in enumerate(results):
            for issue, count in result.issues.items():
                counts.add(issue.name, count, origin)
            if result.needed_length:
                counts.add_needed_lengths(result.needed_length)
            for whole, kept in result.overlong:
                counts.add_overlong(whole, kept)
            if result.samples:
                report.stop_ids |= result.stop_ids
                counts.plain_prompts += result.plain_prompt
                records = [[sample] for sample in result.samples] if result.pieces else [result.samples]
                entries += [Entry(samples, source_index, split_index, file, row.line, number) for samples in records]
        return entries

    def concatenated(self, ids: Ids, first: Entry, counts: IssueCounts) -> Entry | None:
        """Make a record of concatenated documents, with the origin of the first one. A single token is dropped."""
        if len(ids) < 2:
            counts.add(DataIssue.LONE_TOKEN.name, 1, f"{self._names[first.file]}:{first.line}")
            return None
        return replace(first, samples=[plain_sample(ids)])
