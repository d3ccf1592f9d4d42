"""This module checks the settings of `app.generate` and `app.chat`."""

import math
from urllib.parse import urlsplit

from app.config.schema import GenerationConfig, Keep
from app.config.validation.keys import check_least, first_changed
from app.messages import UserError, warn, without_secrets

KEY_VARIABLE = "OPENAI_API_KEY"
GREEDY = "An evaluation generates greedily, with the settings in evaluation.*."
_LEAST = {"samples": 1, "temperature": 0, "max_new_tokens": 1, "batch_size": 1, "concurrency": 1, "timeout": 1}
_COLDEST = 1e-4  # below this, the logits divided by the temperature could overflow


def validate_generation(config: GenerationConfig) -> None:
    check_least(config, _LEAST, "generation.")
    if 0 < config.temperature < _COLDEST:
        raise UserError(f"generation.temperature is below {_COLDEST}. For greedy answers, set it to 0.")
    if not 0 < config.top_p <= 1:
        raise UserError(f"generation.top_p is {config.top_p}. Set it above 0, and to at most 1.")
    if config.temperature == 0 and (key := first_changed(config, "samples", "top_p")):
        raise UserError(
            f"At generation.temperature=0 a prompt has only one answer, so generation.{key} has no effect. Remove it, "
            "or raise the temperature."
        )
    if config.reward is None and (key := first_changed(config, "keep", "min_reward")):
        raise UserError(f"generation.{key} needs rewards. Set generation.reward to a metric or a reward model.")
    if math.isnan(config.min_reward):
        raise UserError("generation.min_reward is not a number. Set it to one.")
    if config.keep is Keep.pairs and config.samples < 2:
        raise UserError("generation.keep=pairs needs several answers to each prompt. Add generation.samples=4.")
    if config.server is not None:
        _check_server(config.server)
        if config.batch_size is not None:
            raise UserError("generation.batch_size is for a local model. With a server, set generation.concurrency.")
    elif key := first_changed(config, "server_model", "concurrency", "timeout"):
        raise UserError(f"generation.{key} is for a server. Set generation.server, or remove it.")


def warn_of_unused_generation(config: GenerationConfig, command: str) -> None:
    """One recipe may serve every command, so these settings are not refused."""
    if key := first_changed(config, *vars(config)):
        warn(f"generation.{key} is for app.generate and app.chat, and has no effect on {command}. {GREEDY}")


def _check_server(url: str) -> None:
    if without_secrets(url) != url:
        raise UserError(f"generation.server holds a secret. Take it out of the URL, and put the key in {KEY_VARIABLE}.")
    try:
        parts = urlsplit(url)
        is_url = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_url = False
    if not is_url:
        raise UserError(f"generation.server is {url}. Set it to a URL such as http://localhost:8000/v1.")
