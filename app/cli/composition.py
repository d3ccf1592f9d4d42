"""From overrides to a checked `Config`, for the commands and for `app.api` alike."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from app.cli.arguments import flags_last, quoted, require_no_trainer_flags
from app.cli.catalogue import CONF, defaults, register, require_known
from app.config import Config
from app.config.adapters import with_adapter_resolved
from app.config.conversion import typed
from app.config.flat import changed_values, is_under
from app.config.validation.run import validate
from app.messages import UserError, first_line


def for_hydra(arguments: Sequence[str]) -> list[str]:
    """The command line in the form that Hydra parses. A name that Hydra would not find is refused here."""
    require_no_trainer_flags(arguments)
    return require_known(register(quoted(flags_last(arguments))))


def to_config(composed: DictConfig) -> Config:
    try:
        values = OmegaConf.to_container(OmegaConf.merge(defaults(), composed), resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {first_line(error)}") from None
    config = with_adapter_resolved(typed(Config, values))
    validate(config)
    return config


def compose_config(overrides: Sequence[str], default_output_dir: str) -> Config:
    """Outside Hydra's own `main`, so there is no job folder for `output_dir` to default to."""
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
    return to_config(composed)


def preset() -> Config:
    """The config with no overrides."""
    return compose_config([], default_output_dir="")


def refuse_unused(config: Config, by: str, keys: Collection[str], apart_from: Collection[str] = ()) -> None:
    for key in changed_values(config, preset()):
        if is_under(key, keys) and not is_under(key, apart_from):
            raise UserError(f"{key} does not apply to {by}. Remove it.")


@contextmanager
def _own_hydra() -> Iterator[None]:
    """The caller may be a Hydra application itself."""
    shared = GlobalHydra.instance()
    callers, shared.hydra = shared.hydra, None
    try:
        with initialize_config_dir(str(CONF), version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = callers
