"""`dataset=chat`: a list of messages, or a request to OpenAI's Responses API with its output."""

from app.config import DatasetConfig
from app.data.formats.columns import column_names, conversation, required, with_history
from app.data.formats.messages import as_messages, read_messages
from app.data.record import BadRecord, Message, Record
from app.data.sources.fields import as_text, find, get
from app.data.sources.tracking import Tracked


def read(fields: Tracked, config: DatasetConfig) -> Record:
    column = find(fields, *column_names("messages", config))
    if column is None and not config.columns.messages and _is_response(fields):
        return conversation(_response(fields), fields, config)
    messages = read_messages(required(fields, "messages", config), "the conversation", fields)
    if (not messages or messages[-1].role != "assistant") and get(fields, "chosen") is not None:
        raise BadRecord(
            "the record is a preference pair. Add dataset=preference objective=dpo. To train on its chosen side, "
            f"add dataset=prompt_completion dataset.columns.prompt={column} dataset.columns.completion=chosen"
        )
    return conversation(with_history(messages, fields), fields, config)


def _is_response(fields: Tracked) -> bool:
    request, output = get(fields, "input"), get(fields, "output")
    return isinstance(request, list) or (isinstance(request, str) and isinstance(output, list))


def _response(fields: Tracked) -> list[Message]:
    messages = as_messages(get(fields, "input"), "user", "`input`", fields)
    if (output := get(fields, "output")) is not None:
        messages += as_messages(output, "assistant", "`output`", fields)
    instructions = get(fields, "instructions")
    return [Message("system", as_text(instructions, "`instructions`")), *messages] if instructions else messages
