"""What a run that goes on with an adapter inherits from that adapter's tokenizer."""

from dataclasses import replace
from pathlib import Path

from app.config import Config
from app.messages import UserError
from app.model.loading import load_tokenizer


def with_adapters_tokenizer(config: Config) -> Config:
    """Its new tokens and its chat template, unless the config sets others."""
    model, dataset, adapter = config.model, config.dataset, config.lora.start_from
    if adapter is None or model.tokenizer is not None or not (Path(adapter).expanduser() / "tokenizer.json").exists():
        return config
    with_theirs = replace(config, model=replace(model, tokenizer=adapter))
    theirs = load_tokenizer(with_theirs.model)
    try:
        own = load_tokenizer(model)
    except UserError:  # the adapter was trained with model.tokenizer, as below
        return with_theirs
    new = theirs.convert_ids_to_tokens(list(range(len(own), len(theirs))))
    if theirs.get_vocab() != own.get_vocab() | {token: len(own) + at for at, token in enumerate(new)}:
        return with_theirs

    if new:
        model = replace(model, add_tokens=list(dict.fromkeys([*new, *(model.add_tokens or [])])))
    template, file = theirs.chat_template, Path(adapter).expanduser() / "chat_template.jinja"
    if dataset.chat_template is None and isinstance(template, str) and template != own.chat_template:
        dataset = replace(dataset, chat_template=str(file) if file.exists() else template)
    return replace(config, model=model, dataset=dataset)
