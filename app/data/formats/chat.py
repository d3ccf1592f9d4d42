"""`dataset=chat`: a list of messages, in OpenAI's or ShareGPT's form."""

from app.config import DatasetConfig
from app.data.formats.columns import column_names, conversation, required
from app.data.formats.messages import read_messages
from app.data.record import BadRecord, Record
from app.data.sources.fields import Fields, find, get


def read(fields: Fields, config: DatasetConfig) -> Record:
    messages = read_messages(required(fields, "messages", config), "the conversation")
    if get(fields, "chosen") is not None and (not messages or messages[-1].role != "assistant"):
        column = find(fields, *column_names("messages", config))
        raise BadRecord(
            "the record is a preference pair. Add dataset=preference objective=dpo. To train on its chosen side, "
            f"add dataset=prompt_completion dataset.columns.prompt={column} dataset.columns.completion=chosen"
        )
    return conversation(messages, fields, config)
