"""This module rewrites a command line, as people type it, into the order and the quoting that Hydra needs."""

import itertools
import re
from collections.abc import Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from app.config.suggestions import suggestion
from app.messages import UserError

_OVERRIDE = re.compile(r"(\+{0,2}[\w.@/-]+=)(.+)", re.S)
_FLAGS_WITH_VALUE = {"-c", "--cfg", "-p", "--package", "--experimental-rerun"}
_FLAGS_WITH_VALUE |= {"-cp", "--config-path", "-cn", "--config-name", "-cd", "--config-dir"}
_HYDRA_FLAGS = _FLAGS_WITH_VALUE | {"--help", "--hydra-help", "--version", "--resolve", "--run", "--multirun"}
_HYDRA_FLAGS |= {"--shell-completion", "--info"}
# These settings hold prose, in which a comma or a brace is text. A value in quotes of its own is left to Hydra.
_PROSE = re.compile(r"""(\+{0,2}dataset\.(?:\w+\.\w+\.)?(?:system|prompt_template)=)(?!null$|['"])(.+)""", re.S)
_SWEEP_FUNCTION = re.compile(r"(choice|range|interval|glob|tag|sort|shuffle|int|float|str|bool)\(")


def flags_last(arguments: Sequence[str]) -> list[str]:
    """Move the flags to the end. Hydra's parser takes the overrides as one unbroken run, which a flag would end."""
    overrides: list[str] = []
    flags: list[str] = []
    for before, argument in itertools.pairwise(["", *arguments]):
        # --info may come without its value, which never looks like an override.
        is_value = before in _FLAGS_WITH_VALUE or (before in ("-i", "--info") and argument.replace("-", "").isalpha())
        (flags if argument.startswith("-") or is_value else overrides).append(argument)
    return overrides + flags


def require_no_trainer_flags(arguments: Sequence[str]) -> None:
    """Refuse a setting that is written as a flag, as other trainers take it: --learning_rate 2e-5."""
    for argument in arguments:
        name = argument.partition("=")[0]
        if name.startswith("--") and not any(flag.startswith(name) for flag in _HYDRA_FLAGS):
            key = name.removeprefix("--").replace("-", "_")
            raise UserError(
                f"There is no flag {name}. Settings are written KEY=VALUE. {suggestion(key) or 'See --help.'}"
            )


def quoted(arguments: Sequence[str]) -> list[str]:
    """Quote only the values that Hydra would refuse: `train[:10%]`, `<|im_end|>`, `~/x`, text that is not ASCII."""
    return [_override(argument, is_sweep(arguments)) for argument in arguments]


def is_sweep(arguments: Sequence[str]) -> bool:
    return bool({"-m", "--multirun", "hydra.mode=MULTIRUN"} & set(arguments))


def _override(argument: str, sweeping: bool) -> str:
    if not sweeping and (prose := _PROSE.fullmatch(argument)):
        return prose[1] + _quote(prose[2])
    match = _OVERRIDE.fullmatch(argument)
    if match is None or argument.startswith("-") or _parses(argument) or _SWEEP_FUNCTION.match(match[2]):
        return argument
    key, value = match.groups()
    if re.fullmatch(r"\[[^\[\]]*\]", value):
        return f"{key}[{_each(value[1:-1])}]"
    template = "{{" in value or "{%" in value
    return key + (_each(value) if sweeping and not template and value.strip(",") else _quote(value))


def _each(values: str) -> str:
    return ",".join(value if _parses(f"key={value}") else _quote(value) for value in values.split(","))


def _quote(value: str) -> str:
    return QuotedString(value, Quote.single).with_quotes()


def _parses(override: str) -> bool:
    try:
        OverridesParser.create().parse_overrides([override])
    except HydraException:
        return False
    return True
