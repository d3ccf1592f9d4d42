"""Translate a config of TRL's command line, such as that of `trl sft --config FILE`."""

import re
from contextlib import suppress
from pathlib import Path

from app.convert import data, trainer
from app.convert.data import Source
from app.convert.ledger import MISSING, Ledger
from app.convert.reading import count, flag, number, text, words
from app.data.record import BadRecord

LEARNING_RATES = {"sft": 2e-5, "dpo": 1e-6, "kto": 1e-6, "reward": 1e-4, "orpo": 1e-6, "cpo": 1e-6, "gkd": 2e-5}
# A config does not name its trainer. Each of these keys belongs to one trainer only.
_OWN_KEYS = {
    "grpo": "num_generations reward_funcs reward_model_name_or_path use_vllm",
    "gkd": "teacher_model_name_or_path",
    "kto": "desirable_weight undesirable_weight",
    "reward": "center_rewards_coefficient",
    "cpo": "cpo_alpha simpo_gamma",
    "sft": "packing assistant_only_loss completion_only_loss dataset_text_field",
}
_TRAINER_OF_LOSS = {"nll": "sft", "chunked_nll": "sft", "dft": "sft", "kto": "kto", "simpo": "cpo"}
_LOSSES = {
    "sft": {"nll": "sft", "chunked_nll": "sft"},
    "dpo": {"sigmoid": "dpo", "ipo": "ipo"},
    "kto": {"kto": "kto"},
    "cpo": {"simpo": "simpo"},
    "gkd": {"nll": "distill"},
    "orpo": {"orpo": "orpo"},
    "reward": {"reward": "reward"},
}
FORMATS = {"chat": "messages", "prompt_completion": "completion", "text": "text"}
"""Each format of records that the user may name for SFT has the column that marks it."""
_KIND_OF_COLUMN = {
    "input_ids": "indexed",
    "completion": "prompt_completion",
    "messages": "chat",
    "conversations": "chat",
}


def translate(ledger: Ledger, path: Path, chosen: str | None = None, kind: str | None = None) -> None:
    """`chosen` and `kind` are the trainer and the format of the records, if the user has named them."""
    trainer.model(ledger)
    trained = _sources(ledger)
    columns = [{FORMATS[kind]} if kind else _columns(source) for source in trained]
    name = chosen or _trainer(ledger, path, columns[0])
    _objective(ledger, name)
    ledger.copy("dataset.streaming", flag)
    if ledger.given.get("max_length", "") is None:
        ledger.skip("The default of dataset.max_length is the model's context.", "max_length")
    else:
        ledger.copy("dataset.max_length", count, 1024)
    _template(ledger)
    is_packed = name in ("sft", "gkd") and ledger.get("packing", flag)
    for source, own in zip(trained, columns, strict=True):
        _records(source, own, is_packed)
    _evaluation(ledger, trained)
    data.finish(ledger, trained, [])

    if ledger.get("use_peft", flag):
        trainer.adapter(ledger, "use_peft", {"rank": 16, "alpha": 32, "dropout": 0.05})
    ledger.skip("Only an adapter has dropout to switch.", "disable_dropout")
    if ledger.get("load_in_4bit", flag):
        trainer.nf4(ledger, "load_in_4bit")
    trainer.quantization_options(ledger)
    trainer.length(ledger, epochs=3)
    trainer.optimizer(ledger, LEARNING_RATES.get(name, 1e-6), "linear")
    trainer.batch(ledger, 8, ["packing"] if is_packed else [])
    names = ("train_sampling_strategy", "shuffle_dataset")
    shuffles = ledger.choice(
        names[0], {"random": True, "sequential": False}, "sequential" if name == "kto" else "random"
    )
    trainer.order(ledger, shuffles or ledger.get(names[1], flag, False), *names)
    trainer.precision(ledger)
    trainer.interval(ledger, "checkpoint.every", "save", "steps", 500)
    trainer.checkpoints(ledger)
    trainer.sharding(ledger)
    trainer.reporting(ledger)
    ledger.skip("TRL's scripts always train.", "do_train")
    for name in ledger.open("model_init_kwargs"):
        if name.endswith(("attn_implementation", "use_kernels", "use_cache", "device_map", "low_cpu_mem_usage")):
            ledger.skip("Spanloom chooses its kernels and places the model itself.", name)
        elif name.endswith("dtype"):
            ledger.skip("train.precision decides the weights' type.", name)


def _trainer(ledger: Ledger, path: Path, columns: set[str] | None) -> str:
    for name, keys in _OWN_KEYS.items():
        if any(map(ledger.has, keys.split())):
            return name
    if losses := ledger.get("loss_type", words):
        return _TRAINER_OF_LOSS.get(losses[0], "dpo")
    if ledger.get("lora_task_type", text) == "SEQ_CLS":
        return "reward"
    if columns is None:
        possible = ["dpo", "orpo", "kto"] if ledger.has("beta") else ["sft", "dpo", "orpo", "kto", "reward"]
    elif "chosen" in columns:
        possible = ["dpo", "orpo", "reward"]
    else:
        return "kto" if {"label", "completion"} <= columns else "sft"
    named = re.findall("[a-z]+", f"{path.name} {Path(ledger.get('output_dir', text, '')).name}".lower())
    name = next((word for word in named if word in possible), possible[0])
    ledger.assumptions.append(f"The config is taken to be for TRL's {name} trainer. If it is not, add --trainer.")
    return name


def _objective(ledger: Ledger, name: str) -> None:
    known = _LOSSES.get(name, {})
    losses = ledger.get("loss_type", words) or ["sigmoid" if name == "cpo" else next(iter(known), name)]
    weights = ledger.get("loss_weights", lambda value: list(map(number, words(value))), [1] * len(losses))
    terms = dict(zip(losses, weights, strict=False))
    sft_weight = terms.pop("sft", None) if "sigmoid" in terms and name == "dpo" else None
    objective = known.get(next(iter(terms)), MISSING) if list(terms.values()) == [1] else MISSING
    if objective == MISSING:
        problem = f"Spanloom has no objective for TRL's {name} trainer with the loss {'+'.join(losses)!r:.60}"
        ledger.refuse(f"{problem}{' at these weights' if ledger.has('loss_weights') else ''}.", "loss_type")
    trainer.objective(ledger, objective, "loss_type")
    if sft_weight is not None:
        ledger.set("objective.sft_weight", sft_weight, "loss_type", "loss_weights")
    if objective == "dpo":
        reason = "TRL's sigmoid loss ignores it. For conservative DPO, set objective.label_smoothing."
        ledger.skip(reason, "label_smoothing")
        ledger.only("f_divergence_type", text, ["reverse_kl"], "DPO's divergence is the reverse KL.")
        ledger.skip("It belongs to another loss.", "f_alpha_divergence_coef", "discopop_tau")
    elif objective == "simpo":
        ledger.only("label_smoothing", number, [0], "SimPO has no label smoothing here.")
    elif objective == "distill":
        _distillation(ledger)


def _distillation(ledger: Ledger) -> None:
    ledger.copy("objective.teacher", text, MISSING)
    beta = ledger.get("beta", number, 0.5)
    divergence = {0: "forward", 1: "reverse"}.get(beta, "jsd")
    ledger.set("objective.divergence", divergence, "beta")
    if divergence == "jsd":
        ledger.set("objective.beta", beta, "beta")
    if ledger.get("lmbda", number, 0.5):
        ledger.refuse("The student learns on the data's answers, and not its own, as with lmbda: 0.", "lmbda")
    ledger.skip("The student samples no answers.", "lmbda", "temperature", "max_new_tokens")


def _sources(ledger: Ledger) -> list[Source]:
    entries, names = data.entry_names(ledger, "datasets")
    trained = data.sources(ledger, names)
    for source, entry in zip(trained, entries, strict=True):
        data.locate(source, entry)
        ledger.skip("Spanloom reads only the columns that it needs.", f"{entry}.columns")
        if (share := ledger.get(f"{entry}.fraction", number)) and len(trained) > 1:
            source.set("weight", share, f"{entry}.fraction")
            ledger.differences.append("An epoch has as many records as all sources, so a small source repeats.")
    if trained:
        return trained
    if not ledger.has("dataset_name"):
        data.without_data(ledger, "dataset_name")
    [source] = data.sources(ledger, ["data"])
    for key in ("path", "config_name", "split"):
        source.copy(key, ledger.name(f"dataset.{key}"))
    source.set("path", source.get("path") or MISSING)
    data.with_split_files(source)
    return [source]


def _columns(source: Source) -> set[str] | None:
    """TRL goes by the first record's columns. They are known only for data on this machine."""
    with suppress(BadRecord):
        for row in source.first_rows(1) or ():
            return {name.strip().lower() for name in row.fields()}
    return None


def _template(ledger: Ledger) -> None:
    path = ledger.copy("dataset.chat_template", text)
    if path and not path.endswith((".jinja", ".j2")):
        ledger.refuse(
            "dataset.chat_template takes a file, and no model. Give its chat_template.jinja.", "chat_template_path"
        )
    ledger.skip("The stop token is the one that the chat template writes.", "eos_token")
    if ledger.has("eos_token"):
        ledger.differences.append("Plain text ends with the tokenizer's own EOS, whatever eos_token is.")


def _records(source: Source, columns: set[str] | None, is_packed: bool) -> None:
    ledger = source.ledger
    objective = ledger.settings["objective"]
    if objective not in ("sft", "distill"):
        source.set("kind", "feedback" if objective == "kto" else "preference")
        return
    if columns is None:
        by_key = {"completion_only_loss": "prompt_completion", "assistant_only_loss": "chat"}
        kind = next((kind for name, kind in by_key.items() if ledger.get(name, flag)), None)
        kind = kind or ("text" if ledger.has("dataset_text_field") else "chat")
        ledger.assumptions.append(
            f"The data cannot be read here, and is taken to be for dataset={kind}. If it is not, add --format."
        )
    else:
        kind = next((kind for column, kind in _KIND_OF_COLUMN.items() if column in columns), "text")
    source.set("kind", kind)

    if kind == "text":
        source.copy("columns.text", "dataset_text_field")
    elif kind == "indexed":
        source.set("plain_text", "labels" not in (columns or ()))
    else:
        names = ("assistant_only_loss", "completion_only_loss")
        only_answers = ledger.get(names[0], flag) or objective == "distill"
        only_answers = only_answers or (kind == "prompt_completion" and ledger.get(names[1], flag, True))
        source.set("train_on.prompts", not only_answers, *names)
    if kind == "chat":
        source.set("rendering", "single", "rendering")

    rule = ledger.choice("truncation_mode", {"keep_start": "truncate", "keep_end": "truncate_left"}, "keep_start")
    if not is_packed:
        source.set("overlong", rule, "truncation_mode")
        ledger.skip("It has no effect without packing.", "packing_strategy")
        return
    strategies = {"bfd": "truncate", "ffd": "truncate"}
    strategies |= {"bfd_split": "split", "wrapped": "split"} if kind == "text" else {}
    source.set("overlong", ledger.choice("packing_strategy", strategies, "bfd"), "packing_strategy")
    if kind == "text" and ledger.get("packing_strategy", text) == "wrapped":
        source.set("concatenate", True, "packing_strategy")


def _evaluation(ledger: Ledger, trained: list[Source]) -> None:
    """Set what is held out and how often it is evaluated."""
    is_sliced = ledger.has("datasets.0.path") and data.hold_out(ledger, "test_split_size", trained)
    if not trainer.interval(ledger, "train.eval_every", "eval", "no", ledger.get("logging_steps", number, 10)):
        return
    if is_sliced:
        return
    if not ledger.has("dataset_name") or len(trained) > 1:
        ledger.refuse("Nothing is held out to evaluate on.", ledger.name("train.eval_every"))
        ledger.set("train.eval_every", None)
        return
    [source] = trained
    path, split = data.split_files(ledger.get("dataset_name", text, ""), ledger.get("dataset_test_split", text, "test"))
    if path != source.get("path"):
        source.set("eval_path", path, "dataset_test_split")
    source.set("eval_split", split, "dataset_test_split")
