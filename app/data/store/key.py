"""A token store's key: a digest of all that decides its tokens, so that a store is never stale."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from app.config import DatasetConfig
from app.data.formats import RecordReader
from app.data.sources.transform import RowTransform

# Settings that leave one split's tokens as they are, or that the key holds by their contents.
NOT_IN_KEY = ("path", "eval_path", "eval_split", "chat_template", "cache_dir", "workers", "skip_missing_shards")
_APP = Path(__file__).parents[2]
_CODE = ("data/**/*.py", "config/splits.py")


def software() -> str:
    """Changes with the code that prepares data, and with the libraries that tokenize."""
    code = [path.read_text(encoding="utf-8") for pattern in _CODE for path in sorted(_APP.glob(pattern))]
    return _digest(json.dumps([code, [version(name) for name in ("transformers", "tokenizers", "jinja2")]]))


def users_code(config: DatasetConfig) -> str:
    """The source of `dataset.transform` and of the user's own format. Empty with neither."""
    return RowTransform(config.transform).source + RecordReader(config).source


def tokenizer_digest(tokenizer: PreTrainedTokenizerBase, stop_ids: list[int]) -> str:
    settings = [tokenizer.chat_template, tokenizer.special_tokens_map, stop_ids]
    return _digest(tokenizer.backend_tokenizer.to_str() + json.dumps([software(), settings], default=str))


def store_key(tokenizer: str, contents: str, names: Sequence[str], config: DatasetConfig) -> str:
    """From the `tokenizer_digest`, and the source's fingerprint and file names."""
    settings = {name: value for name, value in asdict(config).items() if name not in NOT_IN_KEY}
    return _digest(json.dumps([tokenizer, contents, list(names), settings, users_code(config)], default=str))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]
