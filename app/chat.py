"""python -m app.chat [overrides]: talk to a model, an adapter or a checkpoint. Also: spanloom chat."""

import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from app.cli import command
from app.cli.sampling_settings import USED_BY_BOTH, sampling_config
from app.config import Config

_OF_PROMPTS = (
    *("kind", "as_chat", "alpaca", "system", "prompt_template", "chat_template", "template_kwargs", "template_date"),
    *("markers", "parse_special_tokens", "image_options", "cache_dir"),
)
_USED = (*USED_BY_BOTH, *(f"dataset.{key}" for key in _OF_PROMPTS))


def complete(config: Config, overrides: Sequence[str]) -> Config:
    chosen = [re.sub("^dataset=", "dataset.kind=", override) for override in overrides]  # only its kind counts here
    with redirect_stdout(sys.stderr):  # standard output has only the answers
        return sampling_config(config, chosen, "app.chat", _USED)


def main(config: Config) -> None:
    from app.launch.chatting import chat  # imports torch, which a mistake in the config need not wait for

    chat(config)


if __name__ == "__main__":
    command.run(main, "inspect", __doc__, complete)
