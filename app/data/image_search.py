"""Find out whether data has any image. That decides the chat template, so it must be known before tokenizing."""

import itertools
import re
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from app.config import DatasetConfig
from app.config.sources import cache_folder
from app.data.formats import RecordReader
from app.data.formats.images import has_images
from app.data.issues import IssueCounts
from app.data.record import BadRecord
from app.data.sources.locate import Source
from app.data.sources.rows import Row
from app.data.sources.selection import RowSelector
from app.data.sources.transform import RowTransform
from app.data.stream import FIRST_RECORDS, StreamSource
from app.files import published_file

# Every form of an image has one of these words, so a line without them need not be parsed.
_MENTION = re.compile("image|inline_?data", re.I)


def split_has_images(source: Source, config: DatasetConfig, key: str) -> bool:
    """Search the rows that the split selects. The answer is noted in the cache, under the key of their token store."""
    note = cache_folder(config.cache_dir) / f"has-images-v1-{key}.txt"
    with suppress(OSError):
        return note.read_bytes() == b"yes"
    chosen = RowSelector(config, source.names).choose(source, IssueCounts())
    found = _any_image((row for _, row in source.rows(np.sort(chosen))), config)
    with suppress(OSError):  # the token store reports a cache that cannot be written
        note.parent.mkdir(parents=True, exist_ok=True)
        with published_file(note) as partial:
            partial.write_bytes(b"yes" if found else b"no")
    return found


def stream_has_images(source: StreamSource) -> bool:
    """A stream's later records are not known, so a setting for images also counts as having some."""
    config = source.config
    if config.image_dir is not None or config.image_options:
        return True
    selector = RowSelector(config, source.files)
    first = itertools.islice(source.first_rows(), source.skipped + FIRST_RECORDS)
    return _any_image((row for file, row in first if selector.keeps(file, row, IssueCounts())), config)


def _any_image(rows: Iterable[Row], config: DatasetConfig) -> bool:
    transform = RowTransform(config.transform)
    read = RecordReader(config, model_reads_images=True)
    has_users_code = config.transform is not None or config._target_ is not None
    for row in rows:
        if has_users_code or not row.is_json_text or _MENTION.search(row.payload):
            with suppress(BadRecord):  # tokenizing reports it
                if any(has_images(read(fields)) for fields in transform(row.fields())):
                    return True
    return False
