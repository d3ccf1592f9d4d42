"""This module writes an export's files other than its weights: the base's own, patched with what the run changed.

Saving them through transformers would write them in this version's form, which older versions and other programs
misread: transformers 4 takes the default `rope_theta` without a word, and cannot load the tokenizer.
"""

import json
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from app.config import ModelConfig
from app.data.chat.probe import probe_exchange
from app.data.chat.template import Renderer
from app.data.images.processor import write_image_options
from app.data.record import BadRecord
from app.data.tokenize.encoder import DATA_TOKENS
from app.messages import UserError, first_line, warn
from app.model.description import ModelDescription
from app.model.score_head import ScoreHead, stored_labels
from app.model.weights.dequantize import CONFIG_KEYS
from app.model.weights.loading import (
    as_ids,
    load_config,
    load_tokenizer,
    local_folder,
    overridden_config,
    saved_config,
    tokenizer_folder,
    tokenizer_source,
)

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".msgpack", ".ot", ".tflite")
_NOT_COPIED = (*_WEIGHTS, ".index.json", ".jsonl", ".parquet", ".arrow", ".csv", ".nemo", ".onnx_data")
# The model card is written anew. The others describe how the base was trained or quantized, or vouch for its bytes.
_STALE = re.compile(
    r"\..*|README\.md|(trainer_state|adapter_config|spanloom_(base|head)|\w+_results)\.json|.*\.part(ial)?"
    r"|(\w+_)?quant\w*\.(json|txt|ya?ml)|kv_cache_scales\.json|recipe\.ya?ml"
    r"|.*\.(sig|chk|md5|sha256)|(?i:(md5|sha\d+|check)sums?(\.txt)?)"
)
_LARGEST = 2**28
_TEMPLATES = "additional_chat_templates"
_OF_TOKENIZER = re.compile(
    rf".*(token|vocab|merges|chat_template|spiece|sentencepiece|tekken).*|.*\.(model|tiktoken)|{_TEMPLATES}"
)


def fetch_side_files(base: ModelConfig) -> None:
    """Download the base's side files before the run, so that the export needs no network."""
    for name, revision in dict.fromkeys([(base.name_or_path, base.revision), tokenizer_source(base)]):
        if Path(name).expanduser().exists():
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
    """Copy the processors, code, licence and so on, but not the tokenizer's files."""
    for path in _files(local_folder(base.name_or_path, base.revision, "config.json")):
        if not _OF_TOKENIZER.fullmatch(path.name):
            shutil.copyfile(path, folder / path.name)


def copy_tokenizer_files(source: Path, folder: Path) -> None:
    for path in _files(source):
        if _OF_TOKENIZER.fullmatch(path.name):
            shutil.copyfile(path, folder / path.name)
    if (source / _TEMPLATES).is_dir():
        shutil.copytree(source / _TEMPLATES, folder / _TEMPLATES, copy_function=shutil.copyfile)


def write_processor(base: ModelConfig, options: Mapping[str, Any], folder: Path) -> None:
    """Write the base's processor with `dataset.image_options`, so that the export sees images as the run did."""
    if options:
        for path in local_folder(base.name_or_path, base.revision, "config.json").glob("*processor_config.json"):
            shutil.copyfile(path, folder / path.name)
        write_image_options(folder, options)


def patch_config(description: ModelDescription, trained: PreTrainedModel, dtype: str | None, folder: Path) -> None:
    """`dtype` is None where each tensor keeps its type."""
    base = description.source
    with _patched(folder / "config.json") as settings:
        _apply_changes(settings, saved_config(base), overridden_config(base))
        text = _text_settings(settings)
        # A model may have several tables with a row for each token, and a setting for the size of each.
        before = description.config.get_text_config().to_dict()
        for key, size in trained.config.get_text_config().to_dict().items():
            if "vocab_size" in key and size != before.get(key):
                text[key] = size
                if key in settings and settings[key] == before.get(key):  # some wrappers repeat the setting
                    settings[key] = size
        if description.model.all_tied_weights_keys and not getattr(trained.config, "tie_word_embeddings", True):
            settings["tie_word_embeddings"] = text["tie_word_embeddings"] = False
        if base.random_init and "architectures" in settings:
            settings["architectures"] = [type(trained).__name__]
        for own in (settings, text):
            for key in (*CONFIG_KEYS, "transformers_weights"):
                own.pop(key, None)
            if dtype is not None:
                keys = [key for key in ("dtype", "torch_dtype") if key in own]
                own.update(dict.fromkeys(keys or (["dtype"] if own is settings else []), dtype))


def _text_settings(settings: dict[str, Any]) -> dict[str, Any]:
    return settings["text_config"] if isinstance(settings.get("text_config"), dict) else settings


def _apply_changes(written: dict[str, Any], before: dict[str, Any], after: dict[str, Any]) -> None:
    """Write only the changed values, since transformers decodes some as it reads them, such as its infinity."""
    for key, value in after.items():
        if key == "text_config" and isinstance(written.get(key), dict):
            _apply_changes(written[key], before[key], value)
        elif key not in before or value != before[key]:
            written[key] = value


def write_stops(
    base: ModelConfig,
    tokenizer: PreTrainedTokenizerBase,
    generation: GenerationConfig,
    stop_ids: Sequence[int],
    folder: Path,
) -> None:
    """Write the stop tokens to every file that some reader takes them from, if they or the template are new."""
    _write_generation_config(base, generation, stop_ids, folder)
    new = sorted(set(stop_ids) - set(as_ids(generation.eos_token_id)))
    stops_at_eos = tokenizer.eos_token_id in stop_ids
    if not new and (stops_at_eos or tokenizer.chat_template == _original_tokenizer(base).chat_template):
        return
    # llama.cpp's converter reads no generation config. It takes one EOS, from the tokenizer or else from config.json.
    eos = _answer_ending(tokenizer, stop_ids)
    if eos not in (None, tokenizer.eos_token_id):
        _replace_special("eos_token", tokenizer.convert_ids_to_tokens(eos), folder)
    eos = tokenizer.eos_token_id if eos is None else eos
    with _patched(folder / "config.json") as settings:
        for own in (settings, _text_settings(settings)) if settings and eos in stop_ids else ():
            if isinstance(known := own.get("eos_token_id"), list):
                own["eos_token_id"] = list(dict.fromkeys([eos, *stop_ids, *known]))
            elif known is not None or own is _text_settings(settings):
                own["eos_token_id"] = eos
    if (folder / "config.json").exists() and (others := [token for token in new if token != eos]):
        warn(
            f"llama.cpp's converter takes one stop token, and the model also stops at "
            f"{' '.join(tokenizer.convert_ids_to_tokens(others))}. If llama.cpp runs past that, start it with "
            f"--override-kv tokenizer.ggml.eot_token_id=int:{others[0]}."
        )


def write_score_head(
    base: ModelConfig, head: ScoreHead, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, folder: Path
) -> None:
    """Write the class and labels of a reward model or a classifier, and give its config and tokenizer one pad token."""
    (folder / "generation_config.json").unlink(missing_ok=True)
    if head.pad_id not in (None, tokenizer.pad_token_id):
        _replace_special("pad_token", tokenizer.convert_ids_to_tokens(head.pad_id), folder)
    if not (folder / "config.json").exists():  # it is an adapter's folder
        return
    with _patched(folder / "config.json") as settings:
        if head.is_new or head.labels != stored_labels(load_config(base)):
            for key in ("num_labels", "problem_type"):
                settings.pop(key, None)
            settings |= head.settings()
        settings["architectures"] = [type(model).__name__]
        _text_settings(settings)["pad_token_id"] = head.pad_id
        if "pad_token_id" in settings:
            settings["pad_token_id"] = head.pad_id


def _answer_ending(tokenizer: PreTrainedTokenizerBase, stop_ids: Sequence[int]) -> int | None:
    """Return the stop token that ends a plain answer. Only an added token can be EOS without splitting text anew."""
    added = {token.content: at for at, token in tokenizer.added_tokens_decoder.items() if at in stop_ids}
    try:
        ending = probe_exchange(Renderer(tokenizer))[1] if tokenizer.chat_template else ""
    except (BadRecord, UserError):  # the template needs more than a plain exchange
        ending = ""
    if found := [token for token in added if token in ending]:
        return added[min(found, key=ending.index)]
    return None if tokenizer.eos_token_id in stop_ids else min(added.values(), default=None)


def _replace_special(role: str, token: str, folder: Path) -> None:
    with _patched(folder / "tokenizer_config.json") as settings:
        settings[role] = token
    with _patched(folder / "special_tokens_map.json") as named:
        if named:
            named[role] = token


def _write_generation_config(
    base: ModelConfig, generation: GenerationConfig, stop_ids: Sequence[int], folder: Path
) -> None:
    path = folder / "generation_config.json"
    if (own := local_folder(base.name_or_path, base.revision, "config.json") / path.name).exists():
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
    """Write the base's tokenizer, or `model.tokenizer`, with any new tokens and the template that was trained."""
    copy_tokenizer_files(tokenizer_folder(*tokenizer_source(base)), folder)
    if not (folder / "tokenizer.json").exists():
        tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    if base.tokenizer is not None:  # its class may have been inferred from its own model's type
        with _patched(folder / "tokenizer_config.json") as settings:
            settings.setdefault("tokenizer_class", type(tokenizer).__name__)

    if data_tokens := tokenizer.init_kwargs.get(DATA_TOKENS):  # a later run must read them as tokens too
        with _patched(folder / "tokenizer_config.json") as settings:
            settings[DATA_TOKENS] = data_tokens

    original = _original_tokenizer(base)
    if len(tokenizer) > len(original) or tokenizer.get_added_vocab() != original.get_added_vocab():
        _add_tokens(tokenizer, set(original.added_tokens_decoder), folder)
    if tokenizer.chat_template != original.chat_template:
        _replace_template(tokenizer.chat_template, folder)


def _original_tokenizer(base: ModelConfig) -> PreTrainedTokenizerBase:
    """Load from the cached snapshot. By its id, transformers would ask the hub, and wait if that cannot be reached."""
    return load_tokenizer(replace(base, tokenizer=str(tokenizer_folder(*tokenizer_source(base)))))


def _add_tokens(tokenizer: PreTrainedTokenizerBase, old_ids: set[int], folder: Path) -> None:
    added = json.loads(tokenizer.backend_tokenizer.to_str())["added_tokens"]
    with _patched(folder / "tokenizer.json") as definition:
        listed = {token["id"] for token in definition["added_tokens"]}
        definition["added_tokens"] += [token for token in added if token["id"] not in listed]
    with _patched(folder / "tokenizer_config.json") as settings:
        # Beside a tokenizer.model, llama.cpp's converter finds added tokens only in this list and added_tokens.json.
        if "added_tokens_decoder" in settings:
            added = [token for token in added if token["id"] not in old_ids]
        else:  # once the list is there, transformers no longer reads special_tokens_map.json
            with _patched(folder / "special_tokens_map.json") as named:
                settings |= {key: _spelling(value) for key, value in named.items()}
        entries = {str(token["id"]): {key: token[key] for key in token if key != "id"} for token in added}
        settings["added_tokens_decoder"] = settings.get("added_tokens_decoder", {}) | entries
    if (folder / "added_tokens.json").exists():
        with _patched(folder / "added_tokens.json") as ids:
            ids |= {token["content"]: token["id"] for token in added if token["id"] not in old_ids}
    if (folder / "tekken.json").exists():
        warn("The export's tekken.json lacks the new tokens. Serve it with its tokenizer.json.")


def _spelling(entry: Any) -> Any:
    """Return an entry of special_tokens_map.json with each token as its text."""
    if isinstance(entry, list):
        return [_spelling(token) for token in entry]
    return entry.get("content", entry) if isinstance(entry, dict) else entry


def _replace_template(template: str | dict[str, str], folder: Path) -> None:
    """Write the template to every place from which some reader takes it."""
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


def _files(folder: Path) -> list[Path]:
    return [
        path
        for path in sorted(folder.iterdir())
        if path.is_file() and path.stat().st_size <= _LARGEST
        if not path.name.endswith(_NOT_COPIED) and not _STALE.fullmatch(path.name)
    ]


@contextmanager
def _patched(path: Path) -> Iterator[dict[str, Any]]:
    """Yield a JSON file's contents to change in place. If nothing changes, the file is left as it is, or absent."""
    text = path.read_bytes() if path.exists() else b"{}"
    content = json.loads(text)
    yield content
    if json.dumps(content) != json.dumps(json.loads(text)):
        path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
