"""`dataset=prompt_completion`: a prompt and its completion, as text or as messages."""

from dataclasses import replace

from app.config import DatasetConfig
from app.data.formats.columns import conversation, plain_completion, required
from app.data.formats.messages import as_messages
from app.data.record import Record
from app.data.sources.fields import Fields, as_text


def read(fields: Fields, config: DatasetConfig) -> Record:
    prompt, completion = required(fields, "prompt", config), required(fields, "completion", config)
    if not (config.as_chat or isinstance(prompt, list | dict) or isinstance(completion, list | dict)):
        return plain_completion(as_text(prompt, "the prompt"), as_text(completion, "the completion"), fields, config)

    context = [
        replace(message, trained=message.trained and config.train_on.prompts)
        for message in as_messages(prompt, "user", "the prompt")
    ]
    return conversation(context + as_messages(completion, "assistant", "the completion"), fields, config)
