"""Translate an Axolotl config."""

import re

from app.config import AlpacaWording
from app.convert import data, trainer
from app.convert.data import Source
from app.convert.ledger import MISSING, Ledger
from app.convert.reading import count, flag, mapping, number, text, words

_OBJECTIVES = ("dpo", "ipo", "orpo", "simpo", "kto")
# These are the opening sentences of Stanford Alpaca's prompts, which `type: alpaca` trains with.
_TASK = "Below is an instruction that describes a task"
_REQUEST = "Write a response that appropriately completes the request.\n\n"
_ALPACA = {
    "with_input": f"{_TASK}, paired with an input that provides further context. {_REQUEST}{AlpacaWording.with_input}",
    "without_input": f"{_TASK}. {_REQUEST}{AlpacaWording.without_input}",
}
# A type for pairs or feedback is FAMILY.LAYOUT. Spanloom finds the other columns of these layouts by itself.
_FAMILIES = ("chat_template", "chatml", "llama3", "bradley_terry")
_LAYOUTS: dict[str, dict[str, str]] = {
    **{name: {} for name in ("default", "argilla", "argilla_chat", "chat_template")},
    "intel": {"prompt": "question"},
    "icr": {"prompt": "input"},
    "prompt_pairs": {"prompt": "prompt"},
    "ultra": {"prompt": "prompt"},
}
_KERNEL_PLUGINS = ("LigerPlugin", "CutCrossEntropyPlugin", "KernelsPlugin")
_OTHER_TYPE = "Spanloom has no format for this type. Choose one with dataset=, or set dataset.transform."


def translate(ledger: Ledger) -> None:
    trainer.model(ledger)
    ledger.copy("model.config", mapping)
    ledger.only("base_model_config", text, [ledger.settings["model.name_or_path"]], "The config is the model's own.")
    _objective(ledger)
    _tokens(ledger)
    is_packed, is_held_out = _data(ledger)
    _adapter(ledger)
    trainer.length(ledger, epochs=1)
    trainer.optimizer(ledger, None, "cosine")
    if not ledger.has("learning_rate"):
        ledger.assumptions.append("Axolotl has no default learning rate, so Spanloom's applies.")
    ranks = (ledger.copy("parallel.cp", count) or 1) * ledger.get("tensor_parallel_size", count, 1)
    ledger.skip("Spanloom has no tensor parallelism. parallel.shard divides the model.", "tensor_parallel_size")
    trainer.batch(ledger, 1, ["sample_packing"] if is_packed else [], replicas=max(1, ledger.gpus // ranks))
    trainer.order(ledger, not ledger.get("curriculum_sampling", flag), "curriculum_sampling")
    ledger.skip(
        "train.shuffle orders the records of all sources.", "shuffle_merged_datasets", "shuffle_before_merging_datasets"
    )
    trainer.precision(ledger)
    if is_held_out:
        _interval(ledger, "train.eval_every", "eval")
    _interval(ledger, "checkpoint.every", "save")
    trainer.checkpoints(ledger, keep=4)
    trainer.sharding(ledger)
    if ledger.has("fsdp_config"):
        ledger.set("parallel.shard", True, "fsdp_config")
    _logger(ledger)
    if all(plugin.endswith(_KERNEL_PLUGINS) for plugin in ledger.get("plugins", words, [])):
        ledger.skip("Spanloom chooses its kernels itself.", "plugins")
    else:
        ledger.refuse("Spanloom has nothing for Axolotl's plugins, apart from those for kernels.", "plugins")


def _objective(ledger: Ledger) -> None:
    name = ledger.get("rl", text, "reward" if ledger.get("reward_model", flag) else "sft")
    if ledger.has("rl") and name not in _OBJECTIVES:
        ledger.refuse(f"Spanloom has no objective for {name!r:.40}. It converts: {', '.join(_OBJECTIVES)}.", "rl")
        name = MISSING
    trainer.objective(ledger, name, "rl", "reward_model")
    ledger.open("trl")
    if name in _OBJECTIVES and (beta := ledger.get("trl.beta", number)) is not None:
        ledger.set("objective.beta", beta, "trl.beta")
    if name == "reward":
        ledger.only("num_labels", count, [1], "A reward model has one output.")


def _tokens(ledger: Ledger) -> None:
    ledger.copy("model.add_tokens", words)
    for name in ledger.open("special_tokens"):
        if name.endswith(".pad_token"):
            ledger.skip("The default, collator=thd, has no padding.", name)
        elif name.endswith((".eos_token", ".bos_token", ".unk_token")):
            ledger.skip("The tokenizer's own is used, and the stop token is the one that the template writes.", name)
            ledger.differences.append("Plain text gets the tokenizer's own BOS and EOS, whatever special_tokens has.")


def _adapter(ledger: Ledger) -> None:
    if ledger.has("adapter") and ledger.choice("adapter", {"lora": True, "qlora": True}, "lora"):
        trainer.adapter(ledger, "adapter", {}, every_layer=ledger.get("lora_target_linear", flag, False))
    if ledger.get("load_in_4bit", flag):
        trainer.nf4(ledger, "load_in_4bit")
    ledger.open("bnb_config_kwargs")
    trainer.quantization_options(ledger, "bnb_config_kwargs.")


def _interval(ledger: Ledger, key: str, kind: str) -> None:
    if not (times := ledger.get(f"{kind}s_per_epoch", count)):
        trainer.interval(ledger, key, kind, "steps" if ledger.has(f"{kind}_steps") else "epoch", 500)
        return
    # Axolotl makes it a share of the whole run, even where max_steps sets the length.
    intervals = times * ledger.get("num_epochs", number, 1)
    is_epoch = intervals <= 1 or (times == 1 and "train.max_steps" not in ledger.settings)
    value = "epoch" if is_epoch else 10**9 // intervals / 10**9
    ledger.set(key, None if is_epoch and ledger.settings.get("dataset.streaming") else value, f"{kind}s_per_epoch")


def _logger(ledger: Ledger) -> None:
    wanted = {name: [f"use_{name}"] for name in ("wandb", "mlflow", "tensorboard") if ledger.get(f"use_{name}", flag)}
    for name, key in (
        ("wandb", "wandb_project"),
        ("mlflow", "mlflow_tracking_uri"),
        ("mlflow", "mlflow_experiment_name"),
    ):
        if ledger.has(key):
            wanted.setdefault(name, []).append(key)
    if ledger.get("wandb_mode", text) == "disabled":
        wanted.pop("wandb", None)
    trainer.logger(ledger, wanted)
    keys = {"wandb": ("project", "entity", "mode"), "mlflow": ("project", "uri")}
    for key in keys.get(ledger.settings.get("logger", ""), ()):
        ledger.copy(f"logger.{key}", text)


def _data(ledger: Ledger) -> tuple[bool, bool]:
    """Translate all data sets. Tell whether a batch is of packed rows, and whether anything is held out."""
    ledger.copy("dataset.max_length", count, 512)
    ledger.copy("dataset.streaming", flag)
    ledger.copy("dataset.template_kwargs", mapping)
    name = ledger.name("dataset.path")
    if name == "pretraining_dataset":
        ledger.set("dataset.streaming", True, name)
        if isinstance(path := ledger.given[name], str):
            ledger.given[name] = [{"path": path}]
    found = []
    for own in (name, "test_datasets"):
        entries, names = data.entry_names(ledger, own)
        found.append(data.sources(ledger, names, held_out=own != name))
        for source, entry in zip(found[-1], entries, strict=True):
            _source(source, entry)
    trained, held_out = found
    if not trained:
        data.without_data(ledger, name, "It must be a list of data sets, each with a path and a type.")
    for source in trained if len(trained) > 1 and ledger.settings.get("dataset.streaming") else ():
        source.set("weight", 1)
        ledger.differences.append("Each streamed source gives an equal share of the records.")
    is_sliced = bool(trained) and not held_out and data.hold_out(ledger, "val_set_size", trained)
    data.finish(ledger, trained, held_out)
    is_packed = ledger.settings["objective"] == "sft" and ledger.get("sample_packing", flag, name != "datasets")
    return is_packed, is_sliced or bool(held_out)


def _source(source: Source, entry: str) -> None:
    ledger = source.ledger
    data.locate(source, entry)
    ledger.skip("A file's suffix gives its type.", f"{entry}.ds_type")
    ledger.skip("Spanloom runs no data set's code.", f"{entry}.trust_remote_code")
    is_custom = bool(ledger.open(f"{entry}.type"))
    name = ledger.get(f"{entry}.type", text, "pretrain" if entry.startswith("pretraining") else "")
    if ledger.settings["objective"] != "sft":
        _scored(source, entry, "user_defined.default" if is_custom else name)
        return
    rule = ledger.choice("excess_length_strategy", {"drop": "drop", "truncate": "truncate", "raise": "error"}, "drop")
    if name in ("completion", "pretrain"):
        source.set("kind", "text", f"{entry}.type")
        source.set("overlong", "split")
        source.copy("columns.text", f"{entry}.field" if name == "completion" else f"{entry}.text_column")
        return
    source.set("overlong", rule, "excess_length_strategy")
    if name == "" and not is_custom:
        source.set("kind", "indexed", f"{entry}.type")
        return
    source.set("train_on.prompts", ledger.get("train_on_inputs", flag, False), "train_on_inputs")
    if is_custom:
        _instructions(source, f"{entry}.type")
    elif name == "alpaca":
        source.set("kind", "alpaca", f"{entry}.type")
        for key, wording in _ALPACA.items():
            source.set(f"alpaca.{key}", wording, f"{entry}.type")
    else:
        if name not in ("chat_template", "sharegpt"):
            ledger.refuse(_OTHER_TYPE, f"{entry}.type")
        _chat(source, entry)


def _chat(source: Source, entry: str) -> None:
    ledger = source.ledger
    source.set("kind", "chat", f"{entry}.type")
    source.set("rendering", "single", f"{entry}.type")
    for key in ("messages", "tools"):
        source.copy(f"columns.{key}", f"{entry}.field_{key}")
    _messages(source, entry)
    roles = set(ledger.get(f"{entry}.roles_to_train", words, ["assistant"]))
    if roles & set(data.ROLES["user"]):
        source.set("train_on.prompts", True, f"{entry}.roles_to_train")
    if not roles & set(data.ROLES["assistant"]) or roles & set(data.ROLES["tool"]):
        ledger.refuse("Answers are always trained, and tool results never.", f"{entry}.roles_to_train")
    ledger.skip("Spanloom does this anyway.", f"{entry}.roles_to_train", f"{entry}.split_thinking")
    for key in ("train_on_eos", "train_on_eot"):
        ledger.only(f"{entry}.{key}", text, ["turn"], "Each trained answer's stop token is trained, and no other.")
    ledger.only(f"{entry}.message_field_training", text, ["training", "train", "weight"], data.OTHER_MESSAGES)
    ledger.only(f"{entry}.field_thinking", text, ["reasoning_content", "reasoning", "thinking"], data.OTHER_MESSAGES)
    ledger.only(f"{entry}.drop_system_message", flag, [False], "Remove system messages in a dataset.transform.")
    if source.get("overlong") == "drop":
        ledger.differences.append("A conversation that is too long keeps the turns that fit, and is not dropped whole.")


def _messages(source: Source, entry: str, family: str | None = None) -> None:
    """Translate how messages are spelt and rendered. A `family` is a template that the data set's type names."""
    ledger = source.ledger
    ledger.open(f"{entry}.message_property_mappings")
    for key, usual in data.MESSAGE_KEYS.items():
        for name in (f"{entry}.message_property_mappings.{key}", f"{entry}.message_field_{key}"):
            ledger.only(name, text, usual, data.OTHER_MESSAGES)
    for name in ledger.open(f"{entry}.roles"):
        if set(ledger.get(name, words, [])) - set(data.ROLES.get(name.rpartition(".")[2], ())):
            ledger.refuse(data.OTHER_MESSAGES, name)
        ledger.skip("Spanloom reads these roles anyway.", name)
    if ledger.get(f"{entry}.field_system", text, "system") != "system":
        source.copy("columns.system", f"{entry}.field_system")
    ledger.skip("Spanloom reads this column anyway.", f"{entry}.field_system")
    source.copy("system", "default_system_message")

    names = [f"{place}{key}" for place in (f"{entry}.", "") for key in ("chat_template_jinja", "chat_template")]
    name = f"{entry}.type" if family else next(filter(ledger.has, names), "")
    choice = family or ledger.get(name, text, "tokenizer_default")
    template = data.CHATML if choice == "chatml" else choice if name.endswith("jinja") else None
    if template is not None and ledger.settings.get("dataset.chat_template", template) != template:
        ledger.refuse("A run has one chat template, for all of its sources.", name)
    elif template is not None:
        ledger.set("dataset.chat_template", template, name)
    elif choice != "tokenizer_default":
        ledger.assumptions.append(
            f"The model's own chat template stands in for Axolotl's {choice!r:.60}. For a model that has none, or "
            "another, set dataset.chat_template."
        )
    ledger.skip("The template is the model's own, unless dataset.chat_template is set.", *names)


def _instructions(source: Source, entry: str) -> None:
    """Translate a type that words its own prompt."""
    ledger = source.ledger
    source.set("kind", "alpaca")
    system = ledger.get(f"{entry}.system_prompt", text, "")
    opening = system and ledger.get(f"{entry}.system_format", text, "{system}").replace("{system}", system)
    ledger.only(
        f"{entry}.field_system", text, ["system"], "A plain prompt has no system column. Set dataset.prompt_template."
    )
    turn = ledger.get(f"{entry}.format", text, "{instruction} {input} ")
    short_turn = ledger.get(f"{entry}.no_input_format", text, turn.replace("{input}", ""))
    names = [f"{entry}.{key}" for key in ("system_prompt", "system_format", "format", "no_input_format")]
    ledger.skip("It is empty.", *names, f"{entry}.field", f"{entry}.field_input")
    source.copy("columns.output", f"{entry}.field_output")
    if "{input}" in turn:
        for key in ("instruction", "input"):
            if ledger.get(f"{entry}.field_{key}", text) != "input":  # a column that is named must exist
                source.copy(f"columns.{key}", f"{entry}.field_{key}")
        ledger.skip("Spanloom reads this column anyway.", f"{entry}.field_instruction")
        for key, wording in (("with_input", turn), ("without_input", short_turn)):
            source.set(f"alpaca.{key}", opening + re.sub(r"([{}])\1", r"\1", wording), *names)
    else:
        column = ledger.get(f"{entry}.field_instruction", text, "instruction")
        template = re.sub(r"([{}])", r"\1\1", opening) + short_turn.replace("{instruction}", f"{{{column}}}")
        source.set("prompt_template", template, *names, f"{entry}.field_instruction")


def _scored(source: Source, entry: str, name: str) -> None:
    """Translate a data set of pairs or of feedback."""
    ledger = source.ledger
    is_feedback = ledger.settings["objective"] == "kto"
    source.set("kind", "feedback" if is_feedback else "preference", f"{entry}.type")
    answers = ("completion", "label") if is_feedback else ("chosen", "rejected")
    family, _, layout = name.partition(".")
    if family == "user_defined":
        _worded(source, entry if ledger.has(f"{entry}.type") else f"{entry}.type", answers)
    elif family in _FAMILIES and (layout or "default") in _LAYOUTS:
        source.set("as_chat", True, f"{entry}.type")
        for key, column in _LAYOUTS[layout or "default"].items():
            source.set(f"columns.{key}", column, f"{entry}.type")
        if layout == "argilla" and family != "chat_template":
            source.set("columns.prompt", "instruction", f"{entry}.type")
            for key in () if is_feedback else answers:
                source.set(f"columns.{key}", f"{key}_response", f"{entry}.type")
        source.copy("columns.prompt", f"{entry}.field_messages")
        for key in answers:
            source.copy(f"columns.{key}", f"{entry}.field_{key}")
        _messages(source, entry, family if family in ("chatml", "llama3") else None)
    elif name not in ("", "passthrough.default"):
        ledger.refuse(_OTHER_TYPE, f"{entry}.type")


def _worded(source: Source, entry: str, answers: tuple[str, ...]) -> None:
    ledger = source.ledger
    for key in answers:
        source.copy(f"columns.{key}", f"{entry}.field_{key}")
        ledger.only(f"{entry}.{key}_format", text, [f"{{{key}}}"], "To reword an answer, set dataset.transform.")
    template = ledger.get(f"{entry}.prompt_format", text, "{prompt}")
    for key in ("system", "prompt"):
        template = template.replace(f"{{{key}}}", f"{{{ledger.get(f'{entry}.field_{key}', text, key)}}}")
    names = [f"{entry}.{key}" for key in ("prompt_format", "field_prompt", "field_system")]
    source.set("prompt_template", template, *names)
