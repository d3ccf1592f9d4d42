"""This module loads a model's config, tokenizer and weights, from the hub or a folder."""

import copy
import importlib.util
import itertools
import json
import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from app.compat.models import fetches_own_code, find_file
from app.config import ModelConfig
from app.messages import UserError, first_line
from app.model.traits import SCORER_SUFFIX, Architecture, ModelTraits
from app.model.vision.towers import auto_class, without_towers
from app.model.weights.dequantize import CONFIG_KEYS, Quantization

ITS_SOURCE = "Set model.name_or_path to the language model that it was made from."
_HUB_ID = r"\w[\w.-]*(?:/[\w.-]+)?"


def load_config(model: ModelConfig) -> PreTrainedConfig:
    """Load the config with `model.config` applied. A quantized checkpoint gets that of the dequantized model."""
    with fetching(model.name_or_path, "config", "model.name_or_path") as location:
        require_intact([Path(location, "config.json")])
        config = AutoConfig.from_pretrained(location, **_hub_options(model))
    if model.config:
        # Built anew, so that settings derived from these (a list of layer types, say) follow them.
        try:
            config = type(config).from_dict(_overridden(config, saved_config(model), model.config))
        except (ValueError, TypeError, StrictDataclassError) as error:
            raise UserError(f"model.config does not give a valid model: {' '.join(str(error).split())}") from None
    dropped = [vars(own).pop(key, None) for own in (config, config.get_text_config()) for key in CONFIG_KEYS]
    if any(dropped) and not model.random_init:
        Quantization.of(model.name_or_path, saved_config(model))  # refuses what cannot be dequantized
    if model.random_init and Architecture(config).is_scorer:  # with no weights to fit, the run chooses the head
        config.architectures = [name for name in config.architectures if not name.endswith(SCORER_SUFFIX)]
    return config


def overridden_config(model: ModelConfig) -> dict[str, Any]:
    """Return the contents of config.json with `model.config` applied."""
    saved = saved_config(model)
    return _overridden(load_config(replace(model, config={})), saved, model.config) if model.config else saved


def _overridden(config: PreTrainedConfig, saved: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """In a wrapper, a setting that only its language model has goes there."""
    text = getattr(config, "text_config", None)
    own = {key: value for key, value in changes.items() if key != "text_config" and hasattr(config, key)}
    inner = {key: value for key, value in changes.items() if key not in own}
    if inner and text is None:
        raise UserError(f"model.config.{min(inner)} is not a setting of {type(config).__name__}. Remove it.")
    own = {config.attribute_map.get(key, key): value for key, value in own.items()}
    if inner:
        own["text_config"] = _overridden(text, saved.get("text_config") or {}, inner.pop("text_config", {}) | inner)
    if isinstance(layers := own.get("num_hidden_layers"), int) and saved.get("layer_types"):
        own.setdefault("layer_types", list(itertools.islice(itertools.cycle(saved["layer_types"]), layers)))
    return saved | own


def saved_config(model: ModelConfig) -> dict[str, Any]:
    """Return config.json as it is written, without the defaults that a version of transformers fills in."""
    return PreTrainedConfig.get_config_dict(str(Path(model.name_or_path).expanduser()), **_hub_options(model))[0]


def tokenizer_source(model: ModelConfig) -> tuple[str, str | None]:
    """Return the folder or hub id that the tokenizer comes from, and its revision: `model.tokenizer=ID@REVISION`."""
    if model.tokenizer is None:
        return model.name_or_path, model.revision
    if match := not Path(model.tokenizer).expanduser().exists() and re.fullmatch(rf"({_HUB_ID})@(.+)", model.tokenizer):
        return match[1], match[2]
    return model.tokenizer, None


def tokenizer_folder(name: str, revision: str | None) -> Path:
    return local_folder(name, revision, "tokenizer_config.json", "tokenizer.json", "config.json", "tokenizer.model")


def local_folder(name: str, revision: str | None, *files: str) -> Path:
    """Return the folder `name`, or the hub's cached snapshot that has one of these files. It is named by its commit."""
    location = Path(name).expanduser()
    if location.is_dir():
        return location
    for file in files:
        if found := find_file(name, file, revision, required=False):
            return Path(found).parent
    raise OSError(f"found no {files[0]} on the hub or in its cache.")


def load_tokenizer(model: ModelConfig) -> PreTrainedTokenizerBase:
    name, revision = tokenizer_source(model)
    options = _hub_options(model) | {"revision": revision}
    key = "model.name_or_path" if model.tokenizer is None else "model.tokenizer"
    with fetching(name, "tokenizer", key) as location:
        # Left alone, transformers takes mistral-common's tokenizer wherever that is installed and tekken.json is there.
        options |= {"mistral_format": False} if importlib.util.find_spec("mistral_common") else {}
        try:
            tokenizer = AutoTokenizer.from_pretrained(location, **options)
        except Exception as error:  # tokenizers raises a bare Exception
            _explain_tokenizer(Path(location), error)
            raise ValueError(str(error)) from None
    # From a folder with no tokenizer files, transformers builds one that knows only its special tokens.
    if not getattr(tokenizer, "is_fast", False) or len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise UserError(f"{location} has no tokenizer.json. Add model.tokenizer=HUB_ID_OR_FOLDER.")
    return tokenizer


def _explain_tokenizer(folder: Path, error: Exception) -> None:
    require_intact([*(folder / name for name in TOKENIZER_FILES), *folder.glob("*.model")])
    # When it cannot read a SentencePiece file, transformers tries it as tiktoken's, and asks for that package.
    # Those files are lines of base 64, and a protocol buffer begins with a newline.
    is_tiktoken = any(not path.read_bytes().startswith(b"\n") for path in folder.glob("*.model"))
    needs_converter = re.search("tiktoken|sentencepiece|protobuf", str(error), re.I) and not is_tiktoken
    if needs_converter and not all(map(importlib.util.find_spec, ("sentencepiece", "google"))):
        raise UserError(
            f"{folder} has no tokenizer.json, and converting its SentencePiece tokenizer needs two more packages. Run "
            "`pip install sentencepiece protobuf`, or add model.tokenizer=HUB_ID_OR_FOLDER."
        )


def generation_config(model: ModelConfig) -> GenerationConfig | None:
    location = str(Path(model.name_or_path).expanduser())
    try:
        found = find_file(location, "generation_config.json", model.revision, required=False)
    except OSError:
        return None  # loading the model's config says why
    if found is None:
        return None
    require_intact([Path(found)])
    try:
        return GenerationConfig.from_pretrained(Path(found).parent)
    except (ValueError, TypeError) as error:
        raise UserError(f"{found} is not a valid generation config: {first_line(error)}") from None


def generation_stop_ids(model: ModelConfig) -> list[int]:
    return as_ids(getattr(generation_config(model), "eos_token_id", None))


def as_ids(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids or [])


def load_model(
    model: ModelConfig, config: PreTrainedConfig, keep_vision: bool = False, new: Collection[str] = ()
) -> PreTrainedModel:
    """Load the whole language model in fp32 on the host. A random initialisation follows torch's global seed.

    The files need not have the `new` tensors.
    """
    if model.random_init:
        return without_towers(random_model(model, config), keep_vision)
    with fetching(model.name_or_path, "weights", "model.name_or_path") as location:
        loaded, report = _auto(config).from_pretrained(
            location,
            config=config,
            revision=model.revision,
            output_loading_info=True,
            use_kernels=False,  # transformers would otherwise swap in kernels from the hub, which nothing has proved
            ignore_mismatched_sizes=True,  # reported below, with the fix
            **_model_options(model, config),
        )
    absent = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])} - {*new}
    tensors = without_towers(loaded, keep_vision).state_dict()
    require_weights(model, loaded, absent & tensors.keys())
    # transformers unties tensors that differ in the files, and the export would tie them again.
    require_tied(model, loaded.get_expanded_tied_weights_keys(all_submodels=True).items(), tensors)
    return loaded


def random_model(model: ModelConfig, config: PreTrainedConfig) -> PreTrainedModel:
    """Build a randomly initialised model, with any towers."""
    auto, options = _auto(config), _model_options(model, config)
    if model.trust_remote_code and fetches_own_code(auto, config):
        options["code_revision"] = model.revision
    try:
        return auto.from_config(copy.deepcopy(config), **options)
    except (ImportError, AssertionError, AttributeError, KeyError, TypeError, ValueError) as error:
        problem = " ".join(str(error).split())[:300]
        raise UserError(f"transformers cannot build {model.name_or_path} from its config: {problem}") from None


def empty_model(model: ModelConfig, config: PreTrainedConfig) -> PreTrainedModel:
    """Build a whole fp32 model on the meta device. Its buffers are real, since the files may lack them."""
    with init_empty_weights(include_buffers=False):
        empty = random_model(model, config)
    empty.tie_weights()  # on their way to the meta device, tied parameters came apart
    return empty


def _auto(config: PreTrainedConfig) -> Any:
    return auto_class(config) or AutoModelForCausalLM


def require_weights(model: ModelConfig, built: PreTrainedModel, absent: Collection[str]) -> None:
    """Refuse a checkpoint that would leave the `absent` tensors of the `built` model random."""
    if not absent:
        return
    traits = ModelTraits(built)
    body = tuple(path and f"{path}." for path, module in built.named_modules() if module is traits.backbone)
    if not any(name.startswith(body) for name in absent):
        head = "a classifier's" if traits.is_scorer else "a language model's"
        untied = model.config.get("tie_word_embeddings") is False
        raise UserError(
            f"{model.name_or_path} has no weights of the right shape for {head} head ({min(absent)}), "
            "which would be random. "
            + ("Remove model.config.tie_word_embeddings." if untied else f"It may be an embedding model. {ITS_SOURCE}")
        )
    raise UserError(
        f"{model.name_or_path} has no weights of the right shape for {len(absent)} of the model's "
        f"tensors, such as {min(absent)}. To train from scratch, add model.random_init=true."
    )


def require_tied(model: ModelConfig, ties: Iterable[tuple[str, str]], tensors: Mapping[str, Tensor]) -> None:
    """Refuse a checkpoint whose config ties two of these tensors although they differ."""
    for pair in ties:
        if {*pair} <= tensors.keys() and not torch.equal(*(tensors[name] for name in pair)):
            raise UserError(
                f"{model.name_or_path}'s config ties {' to '.join(sorted(pair))}, but they differ "
                "in its files. Add +model.config.tie_word_embeddings=false."
            )


def _model_options(model: ModelConfig, config: PreTrainedConfig) -> dict[str, Any]:
    options: dict[str, Any] = {"dtype": torch.float32, "trust_remote_code": model.trust_remote_code}
    if Architecture(config).caps_attention_scores:
        options["attn_implementation"] = "eager"  # transformers' SDPA path leaves the cap out
    return options


def _hub_options(model: ModelConfig) -> dict[str, Any]:
    return {"revision": model.revision, "trust_remote_code": model.trust_remote_code}


def _refuse_a_run(path: Path, key: str) -> None:
    """Refuse a run's folder or its checkpoints, which are easily mistaken for the run's model."""
    if any(path.glob("*config.json")):
        return
    run = path.parent if any(path.glob("step-*/checkpoint.json")) else path
    exported = run / "model"
    fixes = [f"The run's model is in {exported}."] if (exported / "config.json").exists() else []
    if (run / "checkpoint.json").exists() or any(run.glob("checkpoints/step-*")):
        command = f"python -m app.export {shlex.quote(f'export.run={run}')} output_dir=FOLDER"
        fixes.append(f"To make a model of a checkpoint, run\n  {command}")
    if fixes:
        raise UserError(f"{key}: {path} holds a run or its checkpoints, not a model. {' '.join(fixes)}")


@contextmanager
def fetching(name: str, what: str, key: str) -> Iterator[str]:
    path = Path(name).expanduser()
    if not path.exists() and not re.fullmatch(_HUB_ID, name):
        raise UserError(f"{key}: there is no folder {name}.")
    _refuse_a_run(path, key)
    try:
        yield str(path)
    except (OSError, ValueError, SafetensorError) as error:
        if "trust_remote_code" in str(error):
            fix = "It needs code from its own repository. If you trust that, add model.trust_remote_code=true."
        elif not path.exists():
            fix = (
                "Check the name, the network and, for a gated model, `hf auth login`. To use a folder, run "
                f"`hf download {name} --local-dir FOLDER` where the hub can be reached, and add {key}=FOLDER."
            )
        elif what == "weights":
            fix = "To train from the config alone, add model.random_init=true."
        else:
            fix = f"{key} must be a folder as `save_pretrained` writes it."
        raise UserError(f"Could not load the {what} of {name}: {first_line(error)}\n{fix}") from None


_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "vocab.json")


def require_intact(paths: Iterable[Path]) -> None:
    """Refuse any file that is empty, a Git LFS pointer or unusable JSON. Missing files are skipped."""
    for path in filter(Path.is_file, paths):
        with path.open("rb") as file:
            opening = file.read(len(_LFS_POINTER))
        if opening == _LFS_POINTER:
            raise UserError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.")
        if not opening:
            raise UserError(f"{path} is empty. Copy or download it again.")
        if path.suffix == ".json":
            _require_object(path)


def _require_object(path: Path) -> None:
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}. Mend it, or download it again.") from None
    needed = "weight_map" if path.name.endswith(".index.json") else "model" if path.name == "tokenizer.json" else None
    if not isinstance(content, dict) or (needed and not content.get(needed)):
        raise UserError(f"{path} has no {f'`{needed}`' if needed else 'settings'}. Copy or download it again.")
