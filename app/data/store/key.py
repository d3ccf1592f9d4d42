"""A token store's key is a digest of the data, the settings and the code that decide its tokens."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from app.config import DatasetConfig
from app.data.formats import RecordReader
from app.data.images.files import image_folders
from app.data.images.processor import ImageProcessor
from app.data.sample import SampleSpec
from app.data.sources.transform import RowTransform
from app.data.tokenize.encoder import DATA_TOKENS

# These settings do not change a split's tokens, or enter the key through the contents that they name.
NOT_IN_KEY = (
    "path",
    "eval_path",
    "eval_split",
    "chat_template",
    "cache_dir",
    "workers",
    "skip_missing_shards",
    "image_dir",
)
_APP = Path(__file__).parents[2]
_CODE = ("data/**/*.py", "config/splits.py")


def software() -> str:
    """Return a digest of the code that prepares data, and of the versions of the libraries that tokenize."""
    code = [path.read_text(encoding="utf-8") for pattern in _CODE for path in sorted(_APP.glob(pattern))]
    return _digest(json.dumps([code, [version(name) for name in ("transformers", "tokenizers", "jinja2")]]))


def users_code(config: DatasetConfig) -> str:
    """Return the source code of `dataset.transform` and of the user's own format, or "" if neither is set."""
    return RowTransform(config.transform).source + RecordReader(config).source


def tokenizer_digest(tokenizer: PreTrainedTokenizerBase, stop_ids: list[int]) -> str:
    settings = [tokenizer.chat_template, tokenizer.special_tokens_map, stop_ids, tokenizer.init_kwargs.get(DATA_TOKENS)]
    return _digest(tokenizer.backend_tokenizer.to_str() + json.dumps([software(), settings], default=str))


def store_key(
    tokenizer: str,
    contents: str,
    names: Sequence[str],
    config: DatasetConfig,
    spec: SampleSpec,
    processor: ImageProcessor | None = None,
) -> str:
    """`tokenizer` is a `tokenizer_digest`. `contents` and `names` are the source's fingerprint and file names."""
    settings = {name: value for name, value in asdict(config).items() if name not in NOT_IN_KEY}
    settings |= {name: value for name, value in vars(spec).items() if name != "span_rule"}
    if processor is not None:  # the store holds where its images lie
        settings |= {"processor": processor.settings, "image_folders": image_folders(config, names)}
    return _digest(json.dumps([tokenizer, contents, list(names), settings, users_code(config)], default=str))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]
