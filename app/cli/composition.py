"""From overrides to a checked `Config`, for the commands and for `app.api` alike."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from app.cli.arguments import flags_last, quoted, require_no_trainer_flags
from app.cli.catalogue import CONF, defaults, register, require_known
from app.config import Config
from app.config.conversion import typed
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
    config = typed(Config, values)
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
