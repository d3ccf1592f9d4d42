"""Read `dataset=feedback` rows, which hold an answer and a label that says whether it is desirable."""

from dataclasses import replace

from app.config import DatasetConfig
from app.data.formats import alpaca, chat, prompt_completion
from app.data.formats.columns import has_column
from app.data.record import BadRecord, Conversation, Record
from app.data.sources.fields import Tracked


def read(fields: Tracked, config: DatasetConfig) -> Record:
    """Read the answer in any of the supervised forms. The label is read with the objective's other fields."""
    if config.columns.completion or has_column(fields, "completion", config):
        return prompt_completion.read(fields, config)
    if has_column(fields, "messages", config):
        return _with_last_answer(chat.read(fields, config))
    if config.columns.output or has_column(fields, "instruction", config):
        return _with_last_answer(alpaca.read(fields, config))
    return prompt_completion.read(fields, config)


def _with_last_answer(record: Record) -> Record:
    """The label judges the last answer, so any earlier ones are only its context."""
    if not isinstance(record, Conversation):
        return record
    if not record.messages or record.messages[-1].role != "assistant":
        raise BadRecord("the conversation does not end with an answer for its label to judge")
    *context, answer = record.messages
    return replace(record, messages=(*(replace(message, trained=False) for message in context), answer))
