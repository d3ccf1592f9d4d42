"""Translate a LLaMA-Factory config, with the entries of dataset_info.json that it names."""

import json
from pathlib import Path
from typing import Any

from app.convert import data, trainer
from app.convert.data import Source
from app.convert.ledger import MISSING, Ledger
from app.convert.reading import count, flag, number, text, whole, words
from app.messages import first_line

INFO = "dataset_info.json"
_STAGES = {"pt": "sft", "sft": "sft", "rm": "reward", "dpo": "dpo", "kto": "kto"}
_LOSSES = {"sigmoid": "dpo", "ipo": "ipo", "orpo": "orpo", "simpo": "simpo"}
_PLAIN_TEMPLATES = ("default", "empty", "alpaca", "vicuna", "fewshot")
# Each of Spanloom's columns has LLaMA-Factory's name for it and that name's default.
_ALPACA = {"instruction": ("prompt", "instruction"), "input": ("query", None), "output": ("response", "output")}
_FIXED_COLUMNS = {"history": ["history"], "images": ["images", "image"]}
_JOINED = "A blank line separates an instruction from its input. In LLaMA-Factory it is one line break."
_TAGS = {"user": "user", "assistant": "assistant", "system": "system", "observation": "tool", "function": "function"}


def translate(ledger: Ledger) -> None:
    trainer.model(ledger)
    ledger.only("do_train", flag, [True], "This config trains nothing. app.evaluate and app.export do the rest.")
    stage = ledger.get("stage", text, "sft")
    name = ledger.choice("stage", _STAGES, "sft") if stage != "dpo" else ledger.choice("pref_loss", _LOSSES, "sigmoid")
    is_known = stage in _STAGES and (stage != "dpo" or ledger.get("pref_loss", text, "sigmoid") in _LOSSES)
    trainer.objective(ledger, name if is_known else MISSING, "stage", *(["pref_loss"] if stage == "dpo" else []))
    switches = ["packing", "neat_packing"]
    is_packed = stage in ("pt", "sft") and (
        ledger.get("packing", flag, stage == "pt") or ledger.get("neat_packing", flag)
    )
    is_held_out = _data(ledger, stage, is_packed)
    _weights(ledger)
    trainer.length(ledger, epochs=3)
    trainer.optimizer(ledger, 5e-5, "linear")
    trainer.batch(ledger, 8, switches if is_packed else [])
    shuffles = ledger.choice("train_sampling_strategy", {"random": True, "sequential": False}, "random")
    shuffles = shuffles and not ledger.get("disable_shuffling", flag)
    trainer.order(ledger, shuffles, "disable_shuffling", "train_sampling_strategy")
    trainer.precision(ledger)
    if is_held_out:
        trainer.interval(ledger, "train.eval_every", "eval", "no", ledger.get("logging_steps", number, 500))
    trainer.interval(ledger, "checkpoint.every", "save", "steps", 500)
    trainer.checkpoints(ledger)
    trainer.sharding(ledger)
    trainer.reporting(ledger)


def _weights(ledger: Ledger) -> None:
    is_lora = ledger.choice("finetuning_type", {"lora": True, "full": False}, "lora")
    if is_lora:
        trainer.adapter(ledger, "finetuning_type", {"rank": 8, "targets": ["all"]})
    ledger.skip("All weights train unless lora.rank is set.", "finetuning_type")
    if "," in ledger.settings.get("lora.start_from", "") or (not is_lora and ledger.has("adapter_name_or_path")):
        ledger.refuse(
            "Spanloom continues one adapter, and merges none first. Export the merged model.", "adapter_name_or_path"
        )
    if (bits := ledger.get("quantization_bit", whole)) == 4:
        trainer.nf4(ledger, "quantization_bit")
    elif bits:
        ledger.refuse("Spanloom quantizes to 4 bits only, with model.quantize=nf4.", "quantization_bit")
    usual = ["bnb", "bitsandbytes", *([] if bits else [ledger.get("quantization_method", text)])]
    ledger.only("quantization_method", text, usual, "Spanloom's 4-bit type is bitsandbytes' NF4.")
    trainer.quantization_options(ledger)

    names = ("freeze_vision_tower", "freeze_multi_modal_projector")
    tower, projector = (not ledger.get(name, flag, True) for name in names)
    if tower or (projector and not is_lora):
        ledger.set("model.train_vision", "all" if tower else "projector", *names)
    if tower and (is_lora or not projector):
        ledger.refuse("model.train_vision=all trains the whole tower, together with the projector.", names[0])
    ledger.skip("The vision parts stay frozen.", *names)

    lists = ("add_tokens", "add_special_tokens", "new_special_tokens")
    special = [token for name in lists[1:] for token in ledger.get(name, words, [])]
    if tokens := ledger.get(lists[0], words, []) + special:
        ledger.set("model.add_tokens", tokens, *lists)
        ledger.set("model.special_tokens", special)


def _data(ledger: Ledger, stage: str, is_packed: bool) -> bool:
    """Translate all data sets, and tell whether anything is held out."""
    ledger.copy("dataset.max_length", count, 2048)
    if ledger.copy("dataset.streaming", flag):
        ledger.copy("dataset.shuffle_buffer", count, 16384)
    if stage != "pt":
        _template(ledger)
    folder = ledger.get("dataset_dir", text, "data")
    names, test_names = (ledger.get(name, words, []) for name in ("dataset", "eval_dataset"))
    if not names:
        data.without_data(ledger, "dataset")
        data.finish(ledger, [], [])
        return False
    info = {name: {"hf_hub_url": name} for name in names + test_names} if folder == "ONLINE" else _info(ledger, folder)
    trained = data.sources(ledger, names)
    held_out = data.sources(ledger, test_names, held_out=True)
    for key, own, sources in (("dataset", names, trained), ("eval_dataset", test_names, held_out)):
        for name, source in zip(own, sources, strict=True):
            entry = f"{INFO}:{name}"
            if info is not None and isinstance(info.get(name), dict):
                ledger.given.setdefault(entry, _as_text(info[name]))
            elif info is not None:
                ledger.refuse(f"{Path(folder, INFO)} has no entry {name!r:.60}.", key)
            _locate(source, entry, key, folder)
            _records(source, entry, stage, is_packed)
    _mix(ledger, trained)
    is_sliced = not held_out and data.hold_out(ledger, "val_size", trained)
    data.finish(ledger, trained, held_out)
    return is_sliced or bool(held_out)


def _info(ledger: Ledger, folder: str) -> dict[str, Any] | None:
    path = Path(folder, INFO)
    try:
        return dict(json.loads(path.read_bytes()))
    except OSError as error:
        problem = f"{error.strerror}. Run the command in the folder in which you run LLaMA-Factory"
    except (ValueError, TypeError, RecursionError) as error:
        problem = f"{first_line(error)}. It must be a JSON object, in UTF-8"
    ledger.refuse(f"Could not read {path}: {problem}.", "dataset")
    return None


def _as_text(value: Any) -> Any:
    """Give JSON's values the form that those of the YAML file have."""
    if isinstance(value, dict):
        return {key: _as_text(item) for key, item in value.items()}
    return json.dumps(value) if isinstance(value, int | float) else value


def _locate(source: Source, entry: str, key: str, folder: str) -> None:
    ledger = source.ledger
    for name in (entry, f"{entry}.columns", f"{entry}.tags"):
        ledger.open(name)
    if hub := ledger.get(f"{entry}.hf_hub_url", text):
        source.set("path", hub, key, f"{entry}.hf_hub_url")
        source.copy("config_name", f"{entry}.subset")
        source.copy("split", f"{entry}.split")
    else:
        file = ledger.get(f"{entry}.file_name", text)
        source.set("path", str(Path(folder, file)) if file else MISSING, key, "dataset_dir", f"{entry}.file_name")
        ledger.only(f"{entry}.split", text, ["train"], "A local file has only the split train.")
    if source.get("path") != MISSING:
        others = (f"{entry}.{name}" for name in ("ms_hub_url", "om_hub_url", "file_name", "file_sha1"))
        ledger.skip("The data is read from dataset.path.", *others, "dataset_dir")
    limits = {name: ledger.get(name, count) for name in ("max_samples", f"{entry}.num_samples")}
    if any(limits.values()):
        source.set("max_records", min(filter(None, limits.values())), *limits)
    if limits[f"{entry}.num_samples"]:
        ledger.differences.append("num_samples takes a source's first records, and repeats none.")


def _records(source: Source, entry: str, stage: str, is_packed: bool) -> None:
    ledger = source.ledger
    columns = f"{entry}.columns"
    is_chat = ledger.choice(f"{entry}.formatting", {"alpaca": False, "sharegpt": True, "openai": True}, "alpaca")
    kinds = {"pt": "text", "kto": "feedback", "dpo": "preference", "rm": "preference"}
    kind = kinds.get(stage, "chat" if is_chat else "alpaca")
    source.set("kind", kind, f"{entry}.formatting", f"{entry}.ranking")
    if ledger.get(f"{entry}.ranking", flag, False) != (kind == "preference") and source.get("path") != MISSING:
        ledger.refuse("Only the stages dpo and rm take a ranking data set, and they need one.", f"{entry}.ranking")
    if kind == "text":
        source.set("columns.text", ledger.get(f"{columns}.prompt", text, "instruction"), f"{columns}.prompt")
        source.set("overlong", "split" if is_packed else "truncate", "packing")
        source.set("concatenate", bool(is_packed), "packing")
        return

    if kind != "chat":
        source.set("as_chat", True, "template")
    source.copy("system", "default_system")
    named = {"system": "system", "tools": "tools"}
    if kind == "preference":
        named |= {"chosen": "chosen", "rejected": "rejected"}
        _prompt_of_pair(source, columns, is_chat)
    elif is_chat:
        source.set("columns.messages", ledger.get(f"{columns}.messages", text, "conversations"), f"{columns}.messages")
    else:
        named |= {key: name for key, (name, _) in _ALPACA.items()}
        ledger.differences.append(_JOINED)
    for key, name in (named | ({"label": "kto_tag"} if kind == "feedback" else {})).items():
        source.copy(f"columns.{key}", f"{columns}.{name}")
    for key, usual in _FIXED_COLUMNS.items():
        ledger.only(f"{columns}.{key}", text, usual, f"Rename the column to {key} in a dataset.transform.")
    if ledger.has(f"{columns}.images"):
        _images(source)
    for key, usual in data.MESSAGE_KEYS.items():
        ledger.only(f"{entry}.tags.{key}_tag", text, usual, data.OTHER_MESSAGES)
    for tag, role in _TAGS.items():
        ledger.only(f"{entry}.tags.{tag}_tag", text, data.ROLES[role], data.OTHER_MESSAGES)
    if stage == "sft":
        source.set("overlong", "truncate", "cutoff_len")
        ledger.differences.append("A long sample loses its end. LLaMA-Factory shortens both its prompt and its answer.")
        if ledger.get("train_on_prompt", flag):
            source.set("train_on.prompts", True, "train_on_prompt")
        if ledger.get("mask_history", flag):
            source.set("train_on.history", False, "mask_history")


def _prompt_of_pair(source: Source, columns: str, is_chat: bool) -> None:
    ledger = source.ledger
    name = f"{columns}.{'messages' if is_chat else 'prompt'}"
    prompt = ledger.get(name, text, "conversations" if is_chat else "instruction")
    query = None if is_chat else ledger.get(f"{columns}.query", text)
    if prompt == "instruction" and query in (None, "input"):
        ledger.skip("Spanloom reads this column anyway.", name, f"{columns}.query")
        ledger.differences.append(_JOINED)
    elif query:
        source.set("prompt_template", f"{{{prompt}}}\n{{{query}}}", name, f"{columns}.query")
    else:
        source.set("columns.prompt", prompt, name)


def _images(source: Source) -> None:
    ledger = source.ledger
    name = ledger.name("dataset.image_dir")
    source.set("image_dir", ledger.get(name, text, ledger.get("dataset_dir", text, "data")), name)
    sizes = {key: size for key in ("max_pixels", "min_pixels") if (size := ledger.get(f"image_{key}", count))}
    if sizes:
        ledger.set("dataset.image_options", sizes, *(f"image_{key}" for key in sizes))
    ledger.assumptions.append(
        "LLaMA-Factory scales images itself, to 768 x 768 pixels by default. Here the model's processor does, by "
        "dataset.image_options. Qwen's processors take max_pixels, and others have their own settings."
    )


def _template(ledger: Ledger) -> None:
    ledger.skip("The data has no images.", "image_max_pixels", "image_min_pixels")
    name = ledger.get("template", text, "")
    if name == "chatml":
        ledger.set("dataset.chat_template", data.CHATML, "template")
    elif name in _PLAIN_TEMPLATES:
        ledger.refuse("Spanloom has no such template. Give its Jinja text in dataset.chat_template.", "template")
    elif name:
        ledger.assumptions.append(
            f"The model's own chat template, with its default system message, stands in for LLaMA-Factory's "
            f"{name!r:.60}. For a model that has none, or another, set dataset.chat_template."
        )
    ledger.skip("The template is the model's own, unless dataset.chat_template is set.", "template")
    if not ledger.get("enable_thinking", flag, True) or name.endswith("_nothink"):
        ledger.set("dataset.template_kwargs", {"enable_thinking": False}, "enable_thinking", "template")


def _mix(ledger: Ledger, trained: list[Source]) -> None:
    strategies = {"concat": False, "interleave_under": True, "interleave_over": True}
    is_interleaved = ledger.choice("mix_strategy", strategies, "concat")
    if len(trained) == 1 or not (is_interleaved or ledger.settings.get("dataset.streaming")):
        return
    shares = ledger.get("interleave_probs", lambda value: list(map(number, words(value))), [1] * len(trained))
    if len(shares) != len(trained):
        ledger.refuse("It needs one number for each data set.", "interleave_probs")
    for source, share in zip(trained, shares, strict=False):
        source.set("weight", share, "interleave_probs", "mix_strategy")
    ledger.differences.append("An epoch has as many records as all sources, so a small source repeats.")
