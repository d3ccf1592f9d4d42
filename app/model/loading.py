"""A model's config, tokenizer and weights, from the hub or a folder."""

import copy
import importlib.util
import itertools
import re
import shlex
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from app.compat.models import find_file
from app.config import ModelConfig
from app.messages import UserError, first_line
from app.model.files import TOKENIZER_FILES, require_intact
from app.model.quantized import Quantization
from app.model.traits import Architecture
from app.model.wrappers import auto_class, without_towers


def load_config(model: ModelConfig) -> PreTrainedConfig:
    """With `model.config` applied. A quantized checkpoint's is that of the dequantized model."""
    with fetching(model.name_or_path, "config", "model.name_or_path") as location:
        require_intact([Path(location, "config.json")])
        config = AutoConfig.from_pretrained(location, **_hub_options(model))
    if model.config:
        # Built anew, so that settings derived from these (a list of layer types, say) follow them.
        try:
            config = type(config).from_dict(_overridden(config, saved_config(model), model.config))
        except (ValueError, TypeError, StrictDataclassError) as error:
            raise UserError(f"model.config does not give a valid model: {' '.join(str(error).split())}") from None
    for own in (config, config.get_text_config()):
        if vars(own).pop("quantization_config", None) and not model.random_init:
            Quantization.of(model.name_or_path, saved_config(model))  # refuses what cannot be dequantized
    return config


def overridden_config(model: ModelConfig) -> dict[str, Any]:
    """config.json with `model.config` applied."""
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
    """config.json as it is written, without the defaults that a version of transformers fills in."""
    return PreTrainedConfig.get_config_dict(str(Path(model.name_or_path).expanduser()), **_hub_options(model))[0]


def load_tokenizer(model: ModelConfig) -> PreTrainedTokenizerBase:
    options = _hub_options(model)
    if model.tokenizer is not None:
        del options["revision"]  # it is the model's
    key = "model.name_or_path" if model.tokenizer is None else "model.tokenizer"
    with fetching(model.tokenizer or model.name_or_path, "tokenizer", key) as location:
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
    """A model need not have one."""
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


def load_model(model: ModelConfig, config: PreTrainedConfig) -> PreTrainedModel:
    """All of the language model's weights, in fp32 on the host. A random initialisation follows torch's global seed."""
    if model.random_init:
        return without_towers(random_model(model, config))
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
    absent = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    require_weights(model, absent & without_towers(loaded).state_dict().keys())
    return loaded


def random_model(model: ModelConfig, config: PreTrainedConfig) -> PreTrainedModel:
    """With any towers."""
    try:
        return _auto(config).from_config(copy.deepcopy(config), **_model_options(model, config))
    except (ImportError, AssertionError, AttributeError, KeyError, TypeError, ValueError) as error:
        problem = " ".join(str(error).split())[:300]
        raise UserError(f"transformers cannot build {model.name_or_path} from its config: {problem}") from None


def empty_model(model: ModelConfig, config: PreTrainedConfig, towers: bool = False) -> PreTrainedModel:
    """fp32 parameters on the meta device. Buffers, which no file may hold, are real."""
    with init_empty_weights(include_buffers=False):
        empty = random_model(model, config)
    empty.tie_weights()  # on their way to the meta device, tied parameters came apart
    return empty if towers else without_towers(empty)


def _auto(config: PreTrainedConfig) -> Any:
    return auto_class(config) or AutoModelForCausalLM


def require_weights(model: ModelConfig, absent: Collection[str]) -> None:
    if absent:
        raise UserError(
            f"{model.name_or_path} has no weights of the right shape for {len(absent)} of the model's "
            f"tensors, such as {min(absent)}. To train from scratch, add model.random_init=true."
        )


def _model_options(model: ModelConfig, config: PreTrainedConfig) -> dict[str, Any]:
    options: dict[str, Any] = {"dtype": torch.float32, "trust_remote_code": model.trust_remote_code}
    if Architecture(config).caps_attention_scores:
        options["attn_implementation"] = "eager"  # transformers' SDPA path leaves the cap out
    return options


def _hub_options(model: ModelConfig) -> dict[str, Any]:
    return {"revision": model.revision, "trust_remote_code": model.trust_remote_code}


def _refuse_a_run(path: Path, key: str) -> None:
    """A run's folder, its checkpoints and each of those are easily taken for its model."""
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
    if not path.exists() and not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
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
