"""A run copies the adapter and the tokenizer that it begins from into its folder, so that the originals may go."""

import shutil
from collections.abc import Callable
from pathlib import Path

from app.checkpoint.earlier_start import ORIGIN, START_ADAPTER, START_TOKENIZER
from app.checkpoint.side_files import copy_tokenizer_files
from app.config import Config
from app.files import published_folder, remove
from app.messages import UserError

_ADAPTER_FILES = ("adapter_*", "spanloom_*", "*token*", "chat_template*", "vocab.*", "merges.txt")
# transformers may take a tokenizer's class from the model's config, and both classes may be the model's own code.
_TOKENIZER_CLASS_FILES = ("config.json", "*.py")


def keep_start_copies(config: Config, run: Path) -> None:
    """Copy `lora.start_from`, and `model.tokenizer` if it is another folder. A hub id is kept by its commit."""
    adapter, tokenizer = config.lora.start_from, config.model.tokenizer
    if adapter is not None:
        _keep(adapter, run / START_ADAPTER, _copy_adapter)
    if tokenizer is not None and tokenizer != adapter and Path(tokenizer).expanduser().is_dir():
        _keep(tokenizer, run / START_TOKENIZER, _copy_tokenizer)
    elif (run / START_TOKENIZER / ORIGIN).exists():  # an earlier start had another tokenizer
        remove(run / START_TOKENIZER)


def _keep(folder: str, copy: Path, copy_files: Callable[[Path, Path], None]) -> None:
    origin = Path(folder).expanduser().resolve()
    if origin == copy.resolve():
        return
    if copy.exists() and not (copy / ORIGIN).exists():
        raise UserError(f"This run would write {copy}, which is not from Spanloom. Move it, or set another output_dir.")
    try:
        if copy.exists():
            remove(copy)
        with published_folder(copy) as partial:
            copy_files(origin, partial)
            (partial / ORIGIN).write_text(str(origin), encoding="utf-8")
    except OSError as error:
        raise UserError(f"Could not copy {origin} to {copy}: {error.strerror}.") from None


def _copy_adapter(origin: Path, copy: Path) -> None:
    """Leave out any checkpoint or model that lies beside the adapter."""
    _copy_matching(_ADAPTER_FILES, origin, copy)


def _copy_tokenizer(origin: Path, copy: Path) -> None:
    copy_tokenizer_files(origin, copy)
    _copy_matching(_TOKENIZER_CLASS_FILES, origin, copy)


def _copy_matching(patterns: tuple[str, ...], origin: Path, copy: Path) -> None:
    for file in {file for pattern in patterns for file in origin.glob(pattern) if file.is_file()}:
        shutil.copyfile(file, copy / file.name)
