"""Read `dataset=labelled` rows, which hold a text or a conversation, and its class."""

from app.config import DatasetConfig
from app.data.formats import chat, prompt_completion
from app.data.formats.columns import conversation, has_column, plain_completion, required, with_history
from app.data.formats.messages import as_messages, from_cells
from app.data.record import Record
from app.data.sources.fields import Tracked, as_text


def read(fields: Tracked, config: DatasetConfig) -> Record:
    """Read what is classified. The label is read with the objective's other fields."""
    column = _column(fields, config)
    if column == "messages":
        return chat.read(fields, config)
    if column == "completion":
        return prompt_completion.read(fields, config)
    [text] = from_cells([required(fields, column, config)], fields)
    if config.as_chat or isinstance(text, list | dict):
        return conversation(with_history(as_messages(text, "user", f"the {column}", fields), fields), fields, config)
    return plain_completion(as_text(text, f"the {column}"), "", fields, config)


def _column(fields: Tracked, config: DatasetConfig) -> str:
    """Return the column that decides the row's form. One that the user has named wins over the usual names."""
    columns = ("messages", "completion", "text", "prompt")
    named = (column for column in columns if getattr(config.columns, column))
    present = (column for column in columns if has_column(fields, column, config))
    return next(named, None) or ("prompt" if config.prompt_template else next(present, "text"))
