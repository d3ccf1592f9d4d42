"""Read `dataset=prompt_completion` rows, which hold a prompt and its completion, as text or as messages."""

from dataclasses import replace

from app.config import DatasetConfig
from app.data.formats.columns import conversation, plain_completion, required, with_history
from app.data.formats.messages import as_messages, from_cells
from app.data.record import Record
from app.data.sources.fields import Tracked, as_text


def read(fields: Tracked, config: DatasetConfig) -> Record:
    prompt, completion = from_cells([required(fields, name, config) for name in ("prompt", "completion")], fields)
    if not (config.as_chat or isinstance(prompt, list | dict) or isinstance(completion, list | dict)):
        return plain_completion(as_text(prompt, "the prompt"), as_text(completion, "the completion"), fields, config)

    context = [
        replace(message, trained=message.trained and config.train_on.prompts)
        for message in with_history(as_messages(prompt, "user", "the prompt", fields), fields)
    ]
    return conversation(context + as_messages(completion, "assistant", "the completion", fields), fields, config)
