"""An adapter's folder as `model.name_or_path`: it becomes the adapter's base, and `lora.start_from`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from app.config.schema import Config
from app.messages import UserError, first_line

ADAPTER_CONFIG = "adapter_config.json"
# Each changes what the adapter computes, or trains something beside it.
_UNSUPPORTED = (
    "use_dora",
    "modules_to_save",
    "lora_bias",
    "layer_replication",
    "alora_invocation_tokens",
    "use_qalora",
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others also change the base's weights
MERGE_FIRST = "Merge it into its base with peft's `merge_and_unload`, and train on the result."


def adapter_settings(folder: str) -> dict[str, Any]:
    path = Path(folder).expanduser() / ADAPTER_CONFIG
    try:
        settings = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"Could not read {path}: {first_line(error)}") from None
    if settings.get("peft_type") != "LORA" or not isinstance(settings.get("r"), int):
        raise UserError(f"{folder} is not a LoRA adapter, which is the only kind that Spanloom trains.")
    special = [key for key in _UNSUPPORTED if settings.get(key)]
    special += ["bias"] if settings.get("bias", "none") != "none" else []
    special += ["init_lora_weights"] if settings.get("init_lora_weights", True) not in _PLAIN_STARTS else []
    if special:
        raise UserError(
            f"The adapter in {folder} has {special[0]}={settings[special[0]]}, so it is not plain LoRA. {MERGE_FIRST}"
        )
    return settings


def with_adapter_resolved(config: Config) -> Config:
    model, lora = config.model, config.lora
    folder = Path(model.name_or_path).expanduser()
    if (folder / ADAPTER_CONFIG).is_file() and not (folder / "config.json").exists():
        settings = adapter_settings(model.name_or_path)
        base = settings.get("base_model_name_or_path")
        if not base or (base.startswith(("/", ".")) and not Path(base).exists()):
            raise UserError(
                f"The base of the adapter in {folder}, {base or 'which it does not name'}, is not here. Set "
                f"model.name_or_path to the base, and add lora.start_from={model.name_or_path}."
            )
        lora = replace(lora, start_from=model.name_or_path)
        model = replace(model, name_or_path=base, revision=model.revision or settings.get("revision"))
    if lora.start_from is None:
        return config

    settings = adapter_settings(lora.start_from)
    own = {"rank": settings["r"], "alpha": settings.get("lora_alpha", 8), "targets": None}
    own["experts"] = bool(settings.get("target_parameters"))
    for key, value in own.items():
        if getattr(lora, key) not in (value, None, False):
            raise UserError(f"lora.{key} is set, but the adapter in {lora.start_from} has its own. Remove the setting.")
    lora = replace(lora, dropout=lora.dropout or settings.get("lora_dropout") or 0.0, **own)
    return replace(config, model=model, lora=lora)
