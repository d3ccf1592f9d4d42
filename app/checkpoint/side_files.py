"""An export's files other than its weights: the base's own, with only what the run changed patched in.

Saving them through transformers would write them in this version's form, which older versions and other programs
misread: transformers 4 takes the default `rope_theta` without a word, and cannot load the tokenizer.
"""

import json
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

from app.compat.models import find_file
from app.config import ModelConfig
from app.messages import first_line, warn
from app.model.loading import as_ids, load_tokenizer, overridden_config, saved_config

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".msgpack", ".ot", ".tflite")
_NOT_COPIED = (*_WEIGHTS, ".index.json", ".jsonl", ".parquet", ".arrow", ".csv", ".nemo", ".onnx_data")
# The model card is written anew, and the others describe the base's own training.
_REPLACED = re.compile(r"\..*|README\.md|(trainer_state|adapter_config|\w+_results)\.json")
_LARGEST = 2**28
_TEMPLATES = "additional_chat_templates"
_OF_TOKENIZER = re.compile(
    rf".*(token|vocab|merges|chat_template|spiece|sentencepiece|tekken).*|.*\.(model|tiktoken)|{_TEMPLATES}"
)


def fetch_side_files(base: ModelConfig) -> None:
    """Before the run, so that the export needs no network."""
    for name, revision in {base.name_or_path: base.revision, base.tokenizer: None}.items():
        if name is None or Path(name).expanduser().exists():
            continue
        skipped = [f"*{suffix}" for suffix in _NOT_COPIED] + [f"[!{_TEMPLATES[0]}]*/*", "assets/*"]
        try:
            snapshot_download(name, revision=revision, ignore_patterns=skipped)
        except Exception as error:  # the hub's client has no common base class
            warn(
                f"Could not fetch all of the files of {name}, such as its licence: {first_line(error)} "
                "The export gets those that are in the cache."
            )


def copy_model_files(base: ModelConfig, folder: Path) -> None:
    """Processors, code, the licence and so on. The tokenizer's files are not among them."""
    for path in _files(_folder_of(base.name_or_path, base.revision, "config.json")):
        if not _OF_TOKENIZER.fullmatch(path.name):
            shutil.copyfile(path, folder / path.name)


def patch_config(base: ModelConfig, trained: PreTrainedConfig, dtype: str | None, folder: Path) -> None:
    """`dtype` is None where each tensor keeps its type."""
    with _patched(folder / "config.json") as settings:
        _apply_changes(settings, saved_config(base), overridden_config(base))
        text = settings.get("text_config") if isinstance(settings.get("text_config"), dict) else settings
        assert text is not None
        vocabulary = trained.get_text_config().vocab_size
        if text.get("vocab_size", vocabulary) != vocabulary or (base.add_tokens and "vocab_size" not in text):
            text["vocab_size"] = vocabulary
        for own in (settings, text):
            for key in ("quantization_config", "transformers_weights"):
                own.pop(key, None)
            if dtype is not None:
                keys = [key for key in ("dtype", "torch_dtype") if key in own]
                own.update(dict.fromkeys(keys or (["dtype"] if own is settings else []), dtype))


def _apply_changes(written: dict[str, Any], before: dict[str, Any], after: dict[str, Any]) -> None:
    """Only those, since transformers decodes some values as it reads them, such as its spelling of infinity."""
    for key, value in after.items():
        if key == "text_config" and isinstance(written.get(key), dict):
            _apply_changes(written[key], before[key], value)
        elif key not in before or value != before[key]:
            written[key] = value


def write_generation_config(
    base: ModelConfig, generation: GenerationConfig, stop_ids: Sequence[int], folder: Path
) -> None:
    """The base's, with any new stop tokens."""
    path = folder / "generation_config.json"
    if (own := _folder_of(base.name_or_path, base.revision, "config.json") / path.name).exists():
        shutil.copyfile(own, path)
    known = as_ids(generation.eos_token_id)
    with _patched(path) as settings:
        if not settings:
            ids = {name: getattr(generation, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
            settings |= {name: value for name, value in ids.items() if value not in (None, -1)}
        if not set(stop_ids) <= set(known):
            settings["eos_token_id"] = list(dict.fromkeys([*stop_ids, *known]))
            settings.pop("_from_model_config", None)  # or transformers would derive it from config.json again


def write_tokenizer(base: ModelConfig, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """The base's files, or those of `model.tokenizer`, with any new tokens and the template that was trained."""
    name, revision = (base.name_or_path, base.revision) if base.tokenizer is None else (base.tokenizer, None)
    source = _folder_of(name, revision, "tokenizer_config.json", "tokenizer.json", "config.json")
    for path in _files(source):
        if _OF_TOKENIZER.fullmatch(path.name):
            shutil.copyfile(path, folder / path.name)
    if (source / _TEMPLATES).is_dir():
        shutil.copytree(source / _TEMPLATES, folder / _TEMPLATES, copy_function=shutil.copyfile)
    if not (folder / "tokenizer.json").exists():
        tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    if base.tokenizer is not None:  # whose class may have followed from its own model's type
        with _patched(folder / "tokenizer_config.json") as settings:
            settings.setdefault("tokenizer_class", type(tokenizer).__name__)

    original = load_tokenizer(base)
    if len(tokenizer) > len(original) or tokenizer.get_added_vocab() != original.get_added_vocab():
        _add_tokens(tokenizer, set(original.added_tokens_decoder), folder)
    if tokenizer.chat_template != original.chat_template:
        _replace_template(tokenizer.chat_template, folder)


def _add_tokens(tokenizer: PreTrainedTokenizerBase, old_ids: set[int], folder: Path) -> None:
    added = json.loads(tokenizer.backend_tokenizer.to_str())["added_tokens"]
    with _patched(folder / "tokenizer.json") as definition:
        listed = {token["id"] for token in definition["added_tokens"]}
        definition["added_tokens"] += [token for token in added if token["id"] not in listed]
    with _patched(folder / "tokenizer_config.json") as settings:
        if "added_tokens_decoder" in settings:
            new = (token for token in added if token["id"] not in old_ids)
            settings["added_tokens_decoder"] |= {str(t["id"]): {k: v for k, v in t.items() if k != "id"} for t in new}
    if (folder / "tekken.json").exists():
        warn("The export's tekken.json lacks the new tokens. Serve it with its tokenizer.json.")


def _replace_template(template: str | dict[str, str], folder: Path) -> None:
    """In every place from which some reader takes it."""
    named = template if isinstance(template, dict) else {"default": template}
    shutil.rmtree(folder / _TEMPLATES, ignore_errors=True)
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    for name, text in named.items():
        path = folder / ("chat_template.jinja" if name == "default" else f"{_TEMPLATES}/{Path(name).name}.jinja")
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")
    inline = template if isinstance(template, str) else [{"name": n, "template": t} for n, t in named.items()]
    for name in ("tokenizer_config.json", "chat_template.json", "processor_config.json"):
        with _patched(folder / name) as settings:
            if "chat_template" in settings:
                settings["chat_template"] = inline


def _folder_of(name: str, revision: str | None, *files: str) -> Path:
    """A local folder, or the hub's snapshot in the cache, which has one of these files."""
    location = Path(name).expanduser()
    if location.is_dir():
        return location
    found = next(filter(None, (find_file(name, file, revision, required=False) for file in files)))
    return Path(found).parent


def _files(folder: Path) -> list[Path]:
    return [
        path
        for path in sorted(folder.iterdir())
        if path.is_file() and path.stat().st_size <= _LARGEST
        if not path.name.endswith(_NOT_COPIED) and not _REPLACED.fullmatch(path.name)
    ]


@contextmanager
def _patched(path: Path) -> Iterator[dict[str, Any]]:
    """A JSON file to change in place. One that does not change is left as it is, or absent."""
    text = path.read_bytes() if path.exists() else b"{}"
    content = json.loads(text)
    yield content
    if json.dumps(content) != json.dumps(json.loads(text)):
        path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
