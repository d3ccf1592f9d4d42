"""This module turns overrides into a checked `Config`, for the commands and for `app.api` alike."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from app.checkpoint.earlier_start import with_earlier_settings, with_kept_copies
from app.cli.arguments import flags_last, quoted, require_no_trainer_flags
from app.cli.catalogue import CONF, defaults, group_keys, preset_models, register, require_known
from app.config import Config
from app.config.adapters import with_adapter_resolved
from app.config.conversion import changed_values, is_under, typed
from app.config.validation.run import validate
from app.messages import UserError, first_line

Completion = Callable[[Config, Sequence[str]], Config]
"""Given a config and its overrides, a command fills in what a saved run knows. The result is then validated."""


def for_hydra(arguments: Sequence[str]) -> list[str]:
    """Return the command line in the form that Hydra parses. Refuse a name that Hydra would not find."""
    require_no_trainer_flags(arguments)
    return require_known(register(quoted(flags_last(arguments))))


def as_given(config: Config, overrides: Sequence[str]) -> Config:
    return config


def resuming(config: Config, overrides: Sequence[str]) -> Config:
    return with_earlier_settings(with_kept_copies(config))


def to_config(composed: DictConfig, overrides: Sequence[str] = (), complete: Completion = resuming) -> Config:
    try:
        values = OmegaConf.to_container(OmegaConf.merge(defaults(), composed), resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {first_line(error)}") from None
    return checked(complete(typed(Config, values), overrides))


def checked(config: Config) -> Config:
    config = with_adapter_resolved(config, preset_models())
    validate(config)
    return config


def compose_config(overrides: Sequence[str], default_output_dir: str, complete: Completion = resuming) -> Config:
    """Compose a config outside `hydra.main`, where `output_dir` has no job folder to default to."""
    if isinstance(overrides, str):
        raise UserError("The overrides must be a list of strings, as in ['+recipe=qwen_thd', 'train.epochs=2'].")
    if flag := next((override for override in overrides if override.startswith("-")), None):
        raise UserError(f"{flag} is a flag of the command line. Here only overrides are taken, for one job.")
    with _own_hydra():
        try:
            composed = compose("config", for_hydra(overrides))
        except HydraException as error:
            raise UserError(" ".join(str(error).split())) from None
    if OmegaConf.to_container(composed).get("output_dir") == Config.output_dir:  # type: ignore[union-attr]
        composed.output_dir = default_output_dir
    return to_config(composed, overrides, complete)


def preset() -> Config:
    """Return the config with no overrides."""
    return compose_config([], "", as_given)


def named_keys(config: Config, overrides: Sequence[str]) -> set[str]:
    """Return the keys that the user has set: on the command line, by the choice of a group, or in a recipe."""
    keys = changed_values(config, preset()).keys() & changed_values(config, Config()).keys()
    for key, _, value in (override.lstrip("+~").partition("=") for override in overrides):
        keys.update(group_keys(key, value) or [key.replace("objective.options.", "objective.", 1)])
    return keys


def refuse_unused(config: Config, by: str, keys: Collection[str], apart_from: Collection[str] = ()) -> None:
    for key in changed_values(config, preset()):
        if is_under(key, keys) and not is_under(key, apart_from):
            raise UserError(f"{key} does not apply to {by}. Remove it.")


@contextmanager
def _own_hydra() -> Iterator[None]:
    """Use a fresh Hydra instance and then restore the caller's, since the caller may be a Hydra application."""
    shared = GlobalHydra.instance()
    callers, shared.hydra = shared.hydra, None
    try:
        with initialize_config_dir(str(CONF), version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = callers
