"""Load the user's code, which `_target_` and `dataset.transform` name as FILE.py:NAME, module:NAME or module.NAME."""

import functools
import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from app.messages import UserError, first_line

_FORMS = "Write FILE.py:NAME or module:NAME."


def load(spec: str, key: str) -> Any:
    """Return the function or class that `spec` names. Error messages name `key`, the setting that holds `spec`."""
    location, name = _split(spec, key)
    with _importing(spec, key):
        module = _run_file(Path(location).expanduser()) if _is_file(location) else importlib.import_module(location)
    return _member(module, name, key)


def load_with_source(spec: str, key: str) -> tuple[Any, str]:
    """Return what `load` does, and the source code that a cache of its results must be keyed on.

    A module is run from its file again if that has changed, so the code that runs is always the code in the key.
    """
    location, name = _split(spec, key)
    with _importing(spec, key):
        path, package = (Path(location).expanduser(), "") if _is_file(location) else _find_module(location)
        module = _run_file(path, package)
    found, source = _member(module, name, key), path.read_text(encoding="utf-8-sig", errors="replace")
    if (home := inspect.getmodule(found)) is not None and home is not module:  # it was imported from another file
        with suppress(OSError, TypeError):
            source += inspect.getsource(home)
    return found, source


def accepted_settings(factory: Callable[..., Any], section: Any, names: tuple[str, ...], group: str) -> dict[str, Any]:
    """Return the settings in `names` that `factory` has a parameter for. Refuse any other that is not its default."""
    parameters, defaults = inspect.signature(factory).parameters, type(section)()
    for name in names:
        if name not in parameters and getattr(section, name) != getattr(defaults, name):
            raise UserError(f"{group}.{name} is set, but {_name(factory)} has no such parameter. Remove the setting.")
    return {name: getattr(section, name) for name in names if name in parameters}


def require_options(factory: Callable[..., Any], positional: int, options: Mapping[str, Any], group: str) -> None:
    """Refuse options that `factory` cannot be called with, after this many positional arguments."""
    signature = inspect.signature(factory)
    try:
        signature.bind(*[None] * positional, **options)
    except TypeError as error:
        known = ", ".join(list(signature.parameters)[positional:]) or "none"
        raise UserError(f"The {group} settings do not suit {_name(factory)}: {error}. Its options: {known}.") from None


def construct(factory: Callable[..., Any], group: str, *arguments: Any, **options: Any) -> Any:
    require_options(factory, len(arguments), options, group)
    try:
        return factory(*arguments, **options)
    except (TypeError, ValueError) as error:
        raise UserError(f"{_name(factory)} refuses the {group} settings: {first_line(error)}") from None


def describe_error(error: BaseException) -> str:
    """Describe an exception from the user's code, with the innermost line that is not in a library."""
    frames = traceback.extract_tb(error.__traceback__)
    libraries = (str(Path(__file__).parent), sys.prefix, sys.base_prefix, "<")
    own = [frame for frame in frames if not frame.filename.startswith(libraries)]
    where = f" (at {own[-1].filename}:{own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {first_line(error)}{where}"


def _split(spec: str, key: str) -> tuple[str, str]:
    location, _, name = spec.rpartition(":" if ":" in spec else ".")
    if not location or not name.isidentifier() or spec.endswith(".py"):
        raise UserError(f"{key} is {spec}. {_FORMS}")
    if location == "__main__":
        raise UserError(f"{key} is {spec}, which other processes cannot import. Save it in a file. {_FORMS}")
    return location, name


def _is_file(location: str) -> bool:
    return location.endswith(".py")


@contextmanager
def _importing(spec: str, key: str) -> Iterator[None]:
    _search_last(os.getcwd())
    importlib.invalidate_caches()
    try:
        yield
    except Exception as error:  # a module is a program, and can fail in any way
        shadowed = isinstance(error, ModuleNotFoundError) and str(error.name).startswith("app.")
        hint = " `app` is Spanloom's package here. Name a file of your own app/ as FILE.py:NAME." if shadowed else ""
        raise UserError(f"{key}: could not load {spec}: {describe_error(error)}.{hint}") from None


def _search_last(folder: str) -> None:
    """Put `folder` last on the import path, so that nothing in it shadows Spanloom or a library."""
    if folder not in sys.path:
        sys.path.append(folder)


def _find_module(name: str) -> tuple[Path, str]:
    found = importlib.util.find_spec(name)
    if found is None or not _is_file(found.origin or ""):
        raise ModuleNotFoundError(f"No Python source for a module named '{name}'", name=name)
    return Path(found.origin or ""), found.parent or ""


def _run_file(path: Path, package: str = "") -> ModuleType:
    if not package:
        _search_last(str(path.absolute().parent))  # so that it can import the files beside it
    return _run_source(path.read_bytes(), str(path.absolute()), package)


@functools.cache
def _run_source(source: bytes, path: str, package: str) -> ModuleType:
    module = ModuleType(f"spanloom_plugin_{hashlib.sha256(os.fsencode(path) + source).hexdigest()[:12]}")
    module.__file__, module.__package__ = path, package
    sys.modules[module.__name__] = module  # where dataclasses look for it
    exec(compile(source, path, "exec"), vars(module))
    return module


def _member(module: ModuleType, name: str, key: str) -> Any:
    if not callable(found := getattr(module, name, None)):
        raise UserError(f"{key}: {module.__file__} has no function or class named {name}.")
    return found


def _name(factory: Callable[..., Any]) -> str:
    return getattr(factory, "__name__", str(factory))
