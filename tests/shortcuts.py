"""The quick tests' shortcuts around Accelerate's launcher, Hydra's composition and matplotlib.

A test that is marked `no_shortcuts` takes none of them, and runs all as a user's job does. So does a `long` one, unless
it is also marked `shortcuts`, as tests/fixtures.py marks some whole folders.
"""

import copy
import functools
import re
from contextlib import ExitStack, contextmanager
from unittest import mock

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from app.cli import composition
from app.cli.arguments import quoted
from app.config import Config
from app.config.conversion import typed
from app.config.suggestions import schema_keys
from tests.processes import fork_ranks

_BY_HYDRA, _KEYS = composition.compose_config, set(schema_keys())
_GROUP = re.compile(r"(model|dataset|collator|parallel|objective|optimizer|logger)=\w+")


@functools.cache
def _with_groups(groups):
    with composition._own_hydra():
        return OmegaConf.to_container(composition.compose("config", composition.for_hydra(groups)))


@functools.cache
def _value(override):
    return OverridesParser.create().parse_overrides(quoted([override]))[0]


def compose_config(overrides, default_output_dir, complete=composition.resuming):
    """Hydra composes each choice of groups once, and plain overrides are set in a copy. It composes all else itself."""
    plain = [word for word in overrides if not _GROUP.fullmatch(word)]
    if isinstance(overrides, str) or any(word.partition("=")[0] not in _KEYS or "$" in word for word in plain):
        return _BY_HYDRA(overrides, default_output_dir, complete)
    values = copy.deepcopy(_with_groups(tuple(filter(_GROUP.fullmatch, overrides))))
    values["output_dir"] = default_output_dir
    for word in plain:
        *path, name = word.partition("=")[0].split(".")
        functools.reduce(dict.get, path, values)[name] = copy.deepcopy(_value(word).value())
    values["dataset"] = OmegaConf.to_container(OmegaConf.create(values["dataset"]), resolve=True)
    if "${" in str(values):
        values = OmegaConf.to_container(OmegaConf.create(values), resolve=True)
    return composition.checked(complete(typed(Config, values), overrides))


@contextmanager
def shortcuts():
    replacements = {"app.launch.launcher._run_apart": fork_ranks, "app.report.charts._chart": lambda *_: ""}
    replacements |= dict.fromkeys(["app.cli.composition.compose_config", "app.api.compose_config"], compose_config)
    with ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(mock.patch(name, replacement))
        yield
