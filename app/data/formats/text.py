"""Read `dataset=text` rows, which hold raw documents."""

from app.config import DatasetConfig
from app.data.formats.columns import required
from app.data.record import Record, Text
from app.data.sources.fields import Fields, as_text


def read(fields: Fields, config: DatasetConfig) -> Record:
    text = required(fields, "text", config)
    return text if isinstance(text, Text) else Text(as_text(text, "the text"))  # a .txt file's rows are Text already
