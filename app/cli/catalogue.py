"""This module finds the config groups and the recipes, gives them to Hydra, and lists them in the help."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import yaml
from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from app.config import Config
from app.config.suggestions import schema_keys, unknown_keys
from app.messages import UserError, say

_PACKAGE = Path(__file__).parents[1]
# A wheel holds conf/ and recipes/ inside the package; a checkout has them beside it.
_ROOT = _PACKAGE if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent
CONF, RECIPES = _ROOT / "conf", _ROOT / "recipes"
OWN_RECIPES = Path("recipes")

_RECIPE = re.compile(r"\+{0,2}recipe=([^\[(]+)")
# With these, Hydra has other places in which to find a recipe or a group's choice.
_SEARCH_OPTIONS = ("--config-", "-cd", "-cp", "-cn", "hydra.searchpath")
_PATH_KEYS = {"model": "model.name_or_path", "dataset": "dataset.path"}
_COMMON = {
    "model.name_or_path=ID_OR_FOLDER": "Any causal language model",
    "dataset=chat dataset.path=FILE": "Your own conversations",
    "dataset.split=train[64:] dataset.eval_split=train[:64]": "Hold out 64 records for evaluation",
    "dataset.max_length=4096": "The longest sample, in tokens",
    "train.batch_size=32 train.epochs=2 optimizer.lr=2e-5": "The batch size is in records, over all ranks",
    "lora.rank=16": "Train a LoRA adapter",
    "parallel.cp=2 parallel.shard=true": "Context parallelism (CP) over 2 ranks, and FSDP2",
    "output_dir=FOLDER": "Where the run is saved; the same command resumes it",
    "evaluation.metrics=[exact_match]": "Generate the held-out answers, and score them",
    "train.dry_run=true train.device_memory=24": "Say whether the job fits a GPU of this many GiB, or what would",
    "export.run=FOLDER export.step=best": "The checkpoint to export or to evaluate",
    "dataset.transform=FILE.py:NAME": "Your own function from a raw row to a record",
    "--multirun optimizer.lr=1e-5,5e-5": "A sweep",
    "--cfg job": "Print every key with its value",
}


def _if_bundled(value: Any, *paths: object) -> Any:
    """Keep a setting of the bundled sample from applying to the user's own files."""
    return value if paths[0] and all(path is None or str(path).startswith("bundled:") for path in paths) else None


OmegaConf.register_new_resolver("if_bundled", _if_bundled, replace=True)


@functools.cache
def preset_models() -> frozenset[str]:
    """Return the hub ids that the `model` group names. They are known to be whole models, without asking the hub."""
    return frozenset(yaml.safe_load(path.read_bytes())["name_or_path"] for path in CONF.glob("model/*.yaml"))


def group_keys(group: str, choice: str) -> list[str]:
    """Return the dotted keys that a group's choice sets, or none if there is no such choice."""
    if choice not in _groups().get(group, ()):
        return []
    return [f"{group}.{key}" for key in OmegaConf.load(CONF / group / f"{choice}.yaml")]  # type: ignore[str-bytes-safe]


def defaults() -> DictConfig:
    """Return the schema's defaults without its types. Hydra merges plain values, and `typed` reports any mistake."""
    return OmegaConf.create(_plain_defaults())


@functools.cache
def _plain_defaults() -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(OmegaConf.structured(Config), enum_to_str=True))


def register(arguments: Sequence[str]) -> list[str]:
    """Give Hydra the schema and the recipes, the user's own among them, and return the arguments for Hydra.

    Without a `recipe` group, `+recipe=x` would pass silently.
    """
    ConfigStore.instance().store(name="schema", node=defaults())
    strict = not _searches_elsewhere(arguments)
    if not strict or any("recipe" in argument or argument.startswith("-") for argument in arguments):
        for path in sorted(RECIPES.glob("*.yaml")):
            _store(path.stem, path)
    return [
        "+recipe=" + ",".join(_find(name.strip("'"), strict) for name in match[1].split(","))
        if (match := _RECIPE.fullmatch(argument)) and (strict or argument.startswith("+"))
        else argument
        for argument in arguments
    ]


def require_known(arguments: Sequence[str]) -> list[str]:
    """Return the arguments for Hydra, but refuse a misspelt key, which Hydra would advise adding with a plus."""
    if _searches_elsewhere(arguments):
        return list(arguments)
    known = {argument: _known(argument) for argument in arguments}
    if unknown := [argument.partition("=")[0] for argument, form in known.items() if form is None]:
        raise UserError(unknown_keys(dict.fromkeys(unknown, ())))
    return [known[argument] or argument for argument in arguments]


def _known(argument: str) -> str | None:
    """Return the argument as Hydra needs it, or None if its key does not exist."""
    key, _, value = argument.partition("=")
    if not re.match(r"[\w.]+=", argument) or key.startswith("hydra."):
        return argument
    groups, keys = _groups(), list(schema_keys())
    if key in groups:
        choices = f"The choices are {', '.join(groups[key])}."
        if re.fullmatch(r"[\w,]+", value) and (unknown := {*value.split(",")} - {*groups[key]}):
            raise UserError(f"There is no {key} {min(unknown)}. {choices}")
        if key in _PATH_KEYS and re.fullmatch(r"[\w-]*[./][\w./-]*", value) and not value.endswith(".yaml"):
            raise UserError(f"{key}= chooses a preset. {choices} For your own, write {_PATH_KEYS[key]}={value}")
    # The key may be a setting, a group of settings, or an item of a setting that is a mapping or a list.
    if any(f"{key}.".startswith(f"{own}.") or own.startswith(f"{key}.") for own in keys):
        return argument
    if f"{key.partition('.')[0]}._target_" in keys:
        return f"++{argument}"  # it may be an option of the user's own code, which only the composed config shows
    return None


def help_text(usage: str) -> str:
    sections = {
        "Recipes (+recipe=NAME, from ./recipes/ too, or +recipe=FILE.yaml)": {
            name: _summary(path) for name, path in _recipes().items()
        },
        "Groups (GROUP=NAME)": {name: ", ".join(choices) for name, choices in _groups().items()},
        "Common overrides": _COMMON,
    }
    lines = [usage]
    for title, rows in sections.items():
        width = max(map(len, rows))
        lines += ["", f"{title}:", *(f"  {name:{width}}  {text}".rstrip() for name, text in rows.items())]
    return "\n".join([*lines, "", "docs/configuration.md explains every key. --hydra-help lists Hydra's own options."])


def _searches_elsewhere(arguments: Sequence[str]) -> bool:
    return any(argument.lstrip("+").startswith(_SEARCH_OPTIONS) for argument in arguments)


def _groups() -> dict[str, list[str]]:
    folders = sorted(filter(Path.is_dir, CONF.iterdir()))
    return {folder.name: sorted(path.stem for path in folder.glob("*.yaml")) for folder in folders}


def _recipes() -> dict[str, Path]:
    return {path.stem: path for folder in (RECIPES, OWN_RECIPES) for path in sorted(folder.glob("*.yaml"))}


def _find(name: str, strict: bool) -> str:
    """Find a recipe by its name or path, register it with Hydra, and return the name that it has there."""
    recipes = _recipes()
    path = Path(name).expanduser()
    if path.suffix in (".yaml", ".yml") and path.is_file():
        name = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)
    elif (name := name.removesuffix(".yaml")) in recipes:
        path = recipes[name]
        if (shipped := RECIPES / path.name).exists() and not shipped.samefile(path):
            say(f"Using {path}, not the recipe of that name that comes with Spanloom.")
    elif strict:
        raise UserError(f"There is no recipe {name}. The choices are {', '.join(recipes)}. Your own go in ./recipes/.")
    else:
        return name
    _store(name, path)
    return name


def _store(name: str, path: Path) -> None:
    try:
        recipe = OmegaConf.load(path)
    except (OSError, ValueError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"Could not read the recipe {path}: {' '.join(str(error).split())}") from None
    if not isinstance(recipe, DictConfig):
        raise UserError(f"The recipe {path} should be a mapping of settings, such as `train: {{epochs: 2}}`.")
    ConfigStore.instance().store(group="recipe", name=name, node=recipe, package="_global_")


def _summary(path: Path) -> str:
    """Return the first sentence of a recipe's opening comment."""
    opening = path.read_text(encoding="utf-8-sig", errors="replace").partition("\n")[0]
    return opening[1:].strip().partition(". ")[0].rstrip(".") if opening.startswith("#") else ""
