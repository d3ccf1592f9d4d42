"""Read `dataset=chat` rows: a list of messages, a call to OpenAI's Responses API, or ms-swift's query and response."""

from app.config import DatasetConfig
from app.data.formats.columns import column_names, conversation, required, with_history
from app.data.formats.messages import as_messages, read_messages
from app.data.record import BadRecord, Message, Record
from app.data.sources.fields import Tracked, as_text, find, get


def read(fields: Tracked, config: DatasetConfig) -> Record:
    column = config.columns.messages or find(fields, *column_names("messages", config))
    if column is None and _is_response(fields):
        return conversation(_response(fields), fields, config)
    if column is None and find(fields, "query") and find(fields, "response"):
        texts = {"user": "query", "assistant": "response"}
        messages = [Message(role, as_text(get(fields, name), f"`{name}`")) for role, name in texts.items()]
    else:
        messages = read_messages(required(fields, "messages", config), "the conversation", fields)
    if not messages or messages[-1].role != "assistant":
        _refuse_pair(fields, column)
    return conversation(with_history(messages, fields), fields, config)


def _refuse_pair(fields: Tracked, column: str | None) -> None:
    problem = "the record is a preference pair. Add dataset=preference objective=dpo"
    if get(fields, "chosen") is not None:
        raise BadRecord(
            f"{problem}. To train on its chosen side, add dataset=prompt_completion dataset.columns.prompt={column} "
            "dataset.columns.completion=chosen"
        )
    if column == "contents" and get(fields, "completions"):
        raise BadRecord(problem)


def _is_response(fields: Tracked) -> bool:
    request, output = get(fields, "input"), get(fields, "output")
    return isinstance(request, list) or (isinstance(request, str) and isinstance(output, list))


def _response(fields: Tracked) -> list[Message]:
    messages = as_messages(get(fields, "input"), "user", "`input`", fields)
    if (output := get(fields, "output")) is not None:
        messages += as_messages(output, "assistant", "`output`", fields)
    instructions = get(fields, "instructions")
    return [Message("system", as_text(instructions, "`instructions`")), *messages] if instructions else messages
