"""An adapter in `model.name_or_path` is resolved to the adapter's base model and a folder in `lora.start_from`."""

import functools
import json
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from app.config.schema import Config
from app.messages import UserError, first_line

ADAPTER_CONFIG = "adapter_config.json"
MERGE_FIRST = "Merge it into its base with peft's `merge_and_unload`, and train on the result."
# With each of these peft settings, the adapter's arithmetic or its training is neither LoRA's nor DoRA's.
_VARIANTS = {
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
    "velora_config": "VeLoRA",
    "layer_replication": "LoRA on repeated layers",
}
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "nora")  # the others change the base, or freeze a factor
KNOWN_SETTINGS = {
    *("r", "lora_alpha", "lora_dropout", "rank_pattern", "alpha_pattern", "use_rslora", "bias", "lora_bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "target_parameters"),
    *("modules_to_save", "trainable_token_indices", "ensure_weight_tying", "fan_in_fan_out", "runtime_config"),
    *("init_lora_weights", "eva_config", "loftq_config", "megatron_config", "megatron_core", "qalora_group_size"),
    *("peft_type", "peft_version", "task_type", "base_model_name_or_path", "revision", "inference_mode"),
    *("auto_mapping", "use_dora"),
}
"""Each of these peft settings is either followed, or has no effect on a trained adapter."""
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_HUB_FILES = ["adapter_*", "*token*", "*vocab*", "merges.txt", "chat_template.*", "additional_chat_templates/*"]


def adapter_settings(folder: str) -> dict[str, Any]:
    path = Path(folder).expanduser() / ADAPTER_CONFIG
    try:
        settings = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"Could not read {path}: {first_line(error)}") from None
    if settings.get("peft_type") != "LORA" or not isinstance(settings.get("r"), int):
        raise UserError(
            f"{folder} is not a LoRA adapter, which is the only kind that Spanloom trains. Its peft_type is "
            f"{settings.get('peft_type')}."
        )
    if settings.get("task_type") not in (None, "CAUSAL_LM", "SEQ_CLS"):
        raise UserError(f"The adapter in {folder} has task_type={settings['task_type']}, so it is no language model's.")
    if settings.get("use_dora") and settings.get("lora_bias"):
        raise UserError(f"The adapter in {folder} has both use_dora and lora_bias, which peft does not allow together.")
    variants = {key: name for key, name in _VARIANTS.items() if settings.get(key)}
    if settings.get("init_lora_weights", True) not in _PLAIN_INITS:
        variants["init_lora_weights"] = "made for changed base weights, or trained in another way,"
    for key, name in variants.items():
        raise UserError(
            f"The adapter in {folder} has {key}={settings[key]}, so it is {name} and not plain LoRA. {MERGE_FIRST}"
        )
    return settings


def with_adapter_resolved(config: Config, known_models: Collection[str] = ()) -> Config:
    """The hub is never asked about the `known_models`, which are not adapters."""
    config = _with_base_apart(config, known_models)
    lora = config.lora
    if lora.start_from is None:
        return config
    folder = _from_hub(lora.start_from, None) or lora.start_from
    settings = adapter_settings(folder)
    own = {"rank": settings["r"], "alpha": settings.get("lora_alpha", 8), "targets": None}
    own["experts"] = bool(settings.get("target_parameters"))
    own |= {"modules_to_save": []} | {key: bool(settings.get(key)) for key in ("use_rslora", "use_dora")}
    for key, value in own.items():
        if getattr(lora, key) not in (value, None, False):
            fix = "Remove the setting."
            if folder == config.model.name_or_path:
                fix += f" To use that folder's own weights alone, move its {ADAPTER_CONFIG} away."
            raise UserError(f"lora.{key} is set, but the adapter in {lora.start_from} has its own. {fix}")
    dropout = (settings.get("lora_dropout") or 0.0) if lora.dropout is None else lora.dropout
    return replace(config, lora=replace(lora, start_from=folder, dropout=dropout, **own))


def _with_base_apart(config: Config, known_models: Collection[str]) -> Config:
    """If `model.name_or_path` is an adapter, return the config with its base there instead."""
    model, lora = config.model, config.lora
    name = model.name_or_path
    snapshot = None if name in known_models or lora.start_from else _from_hub(name, model.revision)
    folder = Path(snapshot or name).expanduser()
    if not (folder / ADAPTER_CONFIG).is_file():
        return config
    if snapshot is None and any((folder / file).exists() for file in _WEIGHTS):
        # transformers adds such an adapter to the weights beside it.
        return replace(config, lora=replace(lora, start_from=lora.start_from or name))
    if lora.start_from not in (None, name):
        raise UserError(f"model.name_or_path and lora.start_from are both adapters. Set the first to {name}'s base.")
    settings = adapter_settings(str(folder))
    base = settings.get("base_model_name_or_path")
    if not base or (base.startswith(("/", ".")) and not Path(base).exists()):
        raise UserError(
            f"The base of the adapter in {name}, {base or 'which it does not name'}, is not here. Set "
            f"model.name_or_path to the base, and add lora.start_from={name}."
        )
    revision = None if snapshot else model.revision  # with a hub id, it was the adapter's
    model = replace(model, name_or_path=base, revision=revision or settings.get("revision"))
    return replace(config, model=model, lora=replace(lora, start_from=snapshot or name))


def _from_hub(name: str, revision: str | None) -> str | None:
    """Download the adapter that a hub id names, and return its folder. Return None for a model or a local path."""
    is_local = not _HUB_ID.fullmatch(name) or Path(name).exists()
    return None if is_local or not _is_adapter(name, revision) else _snapshot(name, revision)


@functools.cache
def _is_adapter(name: str, revision: str | None) -> bool:
    """The cache answers where it can, so that a known model needs no network."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

    try:
        if (cached := try_to_load_from_cache(name, ADAPTER_CONFIG, revision=revision)) is not None:
            return isinstance(cached, str)
        if isinstance(try_to_load_from_cache(name, "config.json", revision=revision), str):
            return False
        get_hf_file_metadata(hf_hub_url(name, ADAPTER_CONFIG, revision=revision))
    except Exception:  # the hub's client has no common base class. Loading the name as a model reports the cause.
        return False
    return True


def _snapshot(name: str, revision: str | None) -> str:
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(name, revision=revision, allow_patterns=_HUB_FILES, ignore_patterns="checkpoint-*/*")
    except Exception as error:
        raise UserError(
            f"Could not download the adapter {name}: {first_line(error)} Run `hf download {name} --local-dir FOLDER` "
            "where the hub can be reached, and give that folder."
        ) from None
