"""Translate the settings that all three peers take from transformers' Trainer, from peft and from TRL's losses."""

import re
from typing import Any

from app.config.peers import NAMES, Peer
from app.convert.ledger import MISSING, Ledger
from app.convert.reading import as_spelt, count, flag, number, text, whole, words

_OPTIMIZERS = {
    **dict.fromkeys(
        ["adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused", "paged_adamw_32bit", "optimi_adamw"],
        "adamw",
    ),
    **dict.fromkeys(
        ["adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit", "ao_adamw_8bit"], "adamw8bit"
    ),
    "muon": "muon",
}
_SCHEDULES = {
    "linear": "linear",
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",
    "constant": "constant",
    "constant_with_warmup": "constant",
    "warmup_stable_decay": "wsd",
}
# Each objective has these settings, with the same defaults in all three peers.
_OBJECTIVE_DEFAULTS: dict[str, dict[str, float | None]] = {
    "dpo": {"beta": 0.1, "label_smoothing": None, "sft_weight": None},
    "ipo": {"beta": 0.1},
    "orpo": {"beta": 0.1},
    "simpo": {"beta": 0.1, "gamma": 0.5},
    "kto": {"beta": 0.1, "desirable_weight": 1.0, "undesirable_weight": 1.0},
    "reward": {"center_weight": None},
}
PAIRED = ("dpo", "ipo", "orpo", "simpo", "reward")
_USUAL_TARGETS = ["q_proj", "v_proj"]
_LOGGERS = ("wandb", "mlflow", "tensorboard")


def model(ledger: Ledger) -> None:
    if ledger.copy("model.name_or_path", text) is None:
        ledger.set("model.name_or_path", MISSING)
        ledger.refuse("The config names no model. Set model.name_or_path.", ledger.name("model.name_or_path"))
    for key in ("model.revision", "model.tokenizer", "output_dir"):
        ledger.copy(key, text)
    for key in ("model.trust_remote_code", "model.random_init"):
        ledger.copy(key, flag)
    ledger.copy("objective.balance_weight", number)
    ledger.copy("dataset.workers", count)


def objective(ledger: Ledger, name: str, *names: str) -> None:
    ledger.set("objective", name, *names)
    for key, default in _OBJECTIVE_DEFAULTS.get(name, {}).items():
        if ledger.name(f"objective.{key}") != "loss_weights":
            ledger.copy(f"objective.{key}", number, default)
    for own in NAMES["objective.sft_weight"].of(ledger.peer) if name != "dpo" else ():
        if own != "loss_weights":
            ledger.only(own, number, [0], f"objective={name} has no term for the chosen answer's cross-entropy.")
    if ledger.settings.get("objective.sft_weight"):
        ledger.differences.append("objective.sft_weight weighs the mean over all of a step's chosen tokens.")
    if name == "kto":
        ledger.differences.append(f"KTO's baseline is taken over the step, and in {ledger.peer} over a micro-batch.")
    if name == "orpo" and ledger.peer is not Peer.llama_factory:
        ledger.differences.append("ORPO's cross-entropy covers the chosen answer, and in TRL its prompt too.")
    if name == "simpo" and ledger.peer is not Peer.llama_factory and ledger.get("cpo_alpha", number, 1):
        ledger.refuse("SimPO has no cross-entropy term here, as with cpo_alpha: 0. The default is 1.", "cpo_alpha")
    ledger.skip("The objective has no such term.", "cpo_alpha")
    ledger.skip("A record that is too long is left out whole.", "max_prompt_length", "max_prompt_len")


def adapter(ledger: Ledger, switch: str, defaults: dict[str, Any], every_layer: bool = False) -> None:
    """`switch` is the key that turned LoRA on, and `defaults` are the peer's for rank, alpha, dropout and targets."""
    if ledger.copy("lora.start_from", text):
        ledger.set("lora.start_from", ledger.settings["lora.start_from"], switch)
        own = [name for key, names in NAMES.items() if key.startswith("lora.") for name in names.of(ledger.peer)]
        ledger.skip("The adapter that the run continues has its own.", *own)
        return
    rank = NAMES["lora.rank"].of(ledger.peer)[0]
    if not ledger.has(rank) and "rank" not in defaults:
        ledger.refuse("An adapter needs a rank.", rank)
    ledger.set("lora.rank", ledger.get(rank, count, defaults.get("rank", 8)), rank, switch)
    ledger.copy("lora.alpha", number, defaults.get("alpha"))
    # TRL's trainers for pairs and feedback switch off all dropout, the adapter's too. The other peers use them.
    name = ledger.settings["objective"]
    is_off = name in (*PAIRED, "kto", "distill") and (name != "reward" or ledger.peer is not Peer.llama_factory)
    if ledger.get("disable_dropout", flag, is_off):
        ledger.set("lora.dropout", 0.0, "disable_dropout")
        ledger.skip(f"{ledger.peer} switches dropout off for this objective.", "lora_dropout")
    else:
        ledger.copy("lora.dropout", number, defaults.get("dropout"))
    for key in ("lora.use_rslora", "lora.use_dora"):
        if ledger.get(ledger.name(key), flag):
            ledger.copy(key, flag)
    ledger.copy("lora.modules_to_save", words)
    _targets(ledger, defaults.get("targets"), every_layer)


def _targets(ledger: Ledger, default: list[str] | None, every_layer: bool) -> None:
    name, *switches = NAMES["lora.targets"].of(ledger.peer)
    targets = ledger.get(name, words, default)
    if every_layer or targets in (["all"], ["all-linear"]):
        targets = ["all-linear", *(own for own in targets or () if own in ("embed_tokens", "lm_head"))]
    elif targets is None:
        targets = _USUAL_TARGETS
        ledger.assumptions.append("peft picks the layers by the model's family. q_proj and v_proj are its usual pick.")
    elif not all(re.fullmatch(r"[\w.]+", target) for target in targets):
        ledger.refuse("lora.targets takes the endings of layers' names, and no regular expression.", name)
    ledger.set("lora.targets", targets, name, *switches)
    experts = ledger.name("lora.experts")
    if parameters := ledger.get(experts, words):
        ledger.set("lora.experts", True, experts)
        if sorted(own.rpartition("experts.")[2] for own in parameters) != ["down_proj", "gate_up_proj"]:
            ledger.refuse("lora.experts adapts gate_up_proj and down_proj of the experts in every layer.", experts)


def nf4(ledger: Ledger, *names: str) -> None:
    ledger.set("model.quantize", "nf4", *names)
    ledger.differences.append("NF4's scales are held in Spanloom's own way, so the weights agree only to rounding.")


def quantization_options(ledger: Ledger, prefix: str = "") -> None:
    for name in ("bnb_4bit_quant_type", "quantization_type"):
        ledger.only(prefix + name, text, ["nf4"], "Spanloom's 4-bit type is NF4.")
    names = ("use_bnb_nested_quant", "bnb_4bit_use_double_quant", "double_quantization", "llm_int8_has_fp16_weight")
    ledger.skip("Spanloom chooses how NF4's scales are held.", *(prefix + name for name in names))


def optimizer(ledger: Ledger, lr: float | None, schedule: str) -> None:
    """`lr` and `schedule` are the peer's defaults. Call this after `length`."""
    name = NAMES["optimizer"].of(ledger.peer)[0]
    chosen = "muon" if ledger.get("use_muon", flag) else ledger.choice(name, _OPTIMIZERS, "adamw_torch")
    ledger.set("optimizer", chosen, name, "use_muon")
    if chosen != "adamw":
        ledger.differences.append(f"optimizer={chosen} is Spanloom's own, so its updates are not exactly the same.")
    ledger.copy("optimizer.lr", number, lr)
    ledger.copy("optimizer.eps", number)
    ledger.copy("optimizer.weight_decay", number)
    if ledger.has("adam_beta1") or ledger.has("adam_beta2"):
        betas = [ledger.get("adam_beta1", number, 0.9), ledger.get("adam_beta2", number, 0.999)]
        ledger.set("optimizer.betas", betas, "adam_beta1", "adam_beta2")
    if (norm := ledger.get("max_grad_norm", number)) is not None:
        ledger.set("optimizer.max_grad_norm", norm if norm > 0 else None, "max_grad_norm")
    name = ledger.name("optimizer.schedule")
    ledger.set("optimizer.schedule", ledger.choice(name, _SCHEDULES, schedule), name)
    _decay(ledger)
    _warmup(ledger, is_used=ledger.get(name, text) != "constant")


def _decay(ledger: Ledger) -> None:
    ledger.open("lr_scheduler_kwargs")
    schedule = ledger.settings["optimizer.schedule"]
    if schedule == "cosine":
        ledger.copy("optimizer.min_lr_ratio", number)
    for name in ("lr_scheduler_kwargs.min_lr_rate", "lr_scheduler_kwargs.min_lr_ratio"):
        if (ratio := ledger.get(name, number)) is not None:
            ledger.set("optimizer.min_lr_ratio", ratio, name)
    floor = ledger.get("lr_scheduler_kwargs.min_lr", number)
    if floor is not None and (peak := ledger.settings.get("optimizer.lr")):
        ledger.set("optimizer.min_lr_ratio", float(f"{floor / peak:.12g}"), "lr_scheduler_kwargs.min_lr")
    if schedule != "wsd":
        return
    shape, length = "lr_scheduler_kwargs.decay_type", "lr_scheduler_kwargs.num_decay_steps"
    ledger.only("lr_scheduler_kwargs.warmup_type", text, ["linear"], "The warm-up is linear.")
    if ledger.get(shape, text) != "linear":
        ledger.refuse(
            "optimizer.schedule=wsd decays linearly, as with decay_type: linear. The default is cosine.", shape
        )
    ledger.skip("Spanloom does this anyway.", shape)
    if (decay := ledger.get(length, count)) and (steps := ledger.settings.get("train.max_steps")):
        # The decay's steps are rounded up, so the share is rounded down.
        ledger.set("optimizer.decay_ratio", decay * 10**9 // steps / 10**9, length)
    else:
        ledger.refuse("optimizer.decay_ratio is a share of the run. Give this key and max_steps, or set it.", length)


def _warmup(ledger: Ledger, is_used: bool) -> None:
    names = ("warmup_steps", "warmup_ratio")
    steps, ratio = (ledger.get(name, number) for name in names)
    if not is_used:
        ledger.set("optimizer.warmup_steps", 0, ledger.name("optimizer.schedule"))
        ledger.skip("transformers' constant schedule has no warm-up.", *names)
        return
    if steps and steps >= 1:
        ledger.set("optimizer.warmup_steps", int(steps), "warmup_steps")
    elif steps or ratio:
        ledger.set("optimizer.warmup_ratio", steps or ratio, "warmup_steps" if steps else "warmup_ratio")
    elif ledger.peer is Peer.axolotl and steps is ratio is None:
        ledger.set("optimizer.warmup_ratio", 0.03, *names)
        ledger.differences.append("Axolotl's default warm-up is rounded down, and has 100 steps at most.")
    else:
        ledger.set("optimizer.warmup_steps", 0, *names)
        return
    ledger.differences.append(
        f"Step n of a warm-up of w steps has n/w of the learning rate. In {ledger.peer} it has (n-1)/w, so the first "
        "step changes nothing. The rates are the same after the warm-up."
    )


def length(ledger: Ledger, epochs: int) -> None:
    if ledger.get("max_steps", whole, -1) > 0:
        ledger.copy("train.max_steps", whole)
        ledger.skip("max_steps wins over it.", ledger.name("train.epochs"))
    else:
        ledger.copy("train.epochs", number, epochs)


def order(ledger: Ledger, shuffles: bool, *names: str) -> None:
    ledger.copy("train.seed", whole, 42)
    ledger.skip("train.seed orders the data too.", "data_seed")
    if not shuffles or any(map(ledger.has, names)):
        ledger.set("train.shuffle", shuffles, *names)
    if shuffles:
        ledger.differences.append("The same seed gives another order of the records.")


def batch(ledger: Ledger, per_device: int, packed_by: list[str], replicas: int | None = None) -> None:
    """`packed_by` are the keys that make a row a pack of records, if it is one. Call this once the length is set."""
    names = NAMES["train.batch_size"].of(ledger.peer)[:2]
    size = ledger.get(names[0], count, per_device)
    accumulation = ledger.get(names[1], count, 1)
    if ledger.peer is Peer.axolotl and not ledger.has(names[1]) and (total := ledger.get("batch_size", count)):
        accumulation = max(1, total // size)
        names.append("batch_size")
    rows = size * accumulation * (replicas or ledger.gpus)
    if not packed_by:
        ledger.set("train.batch_size", rows, *names)
    elif row := ledger.settings.get("dataset.max_length"):
        ledger.set("train.batch_tokens", rows * row, *names, *packed_by)
        ledger.set("train.row_tokens", row, *packed_by)
        ledger.differences.append(
            f"A step is {rows} packed row(s) of {row} tokens. Other records share a row, and never see each other."
        )
    else:
        ledger.refuse("Packed rows need a length.", packed_by[0])


def precision(ledger: Ledger) -> None:
    """`dtype` is the type of the weights, and the other keys are switches for mixed precision."""
    names = list(filter(ledger.has, NAMES["train.precision"].of(ledger.peer)))
    types = set()
    for name in names:
        value = ledger.get(name, text, "").lower()
        if name.endswith("dtype") or value == "auto":
            types.add(value)
        elif value == "full" or ledger.get(name, flag):
            types.add(name)
    if types & {"bf16", "bfloat16", "pure_bf16"}:
        ledger.set("train.precision", "bf16", *names)
    elif types & {"fp16", "float16"}:
        ledger.set("train.precision", "auto", *names)
        ledger.differences.append("Spanloom has no fp16. It takes bf16 on a GPU that has it, and otherwise fp32.")
    elif names:
        is_off = "bf16" in names and ledger.given["bf16"] != "auto"
        ledger.set("train.precision", "fp32" if is_off else "auto", *names)


def interval(ledger: Ledger, key: str, kind: str, default: str, steps: int | float) -> Any:
    """Return the value of `train.eval_every` or `checkpoint.every`, and set it. `kind` is `eval` or `save`.

    `default` and `steps` are the peer's strategy and interval.
    """
    names = [name for name in NAMES[key].of(ledger.peer) if name.endswith("_strategy")]
    name = next(filter(ledger.has, names), names[0])
    every = ledger.get(f"{kind}_steps", number, steps)
    every = int(every) if every >= 1 else every
    epoch = 500 if ledger.settings.get("dataset.streaming") else "epoch"
    value = ledger.choice(name, {"no": None, "false": None, "steps": every, "epoch": epoch}, default)
    ledger.set(key, value, name, *([f"{kind}_steps"] if value == every else []))
    return value


def checkpoints(ledger: Ledger, keep: int | None = None) -> None:
    """Call this once `train.eval_every` is set."""
    if ledger.get("save_total_limit", whole, keep or 0) > 0:
        ledger.copy("checkpoint.keep", whole, keep)
    elif ledger.settings["checkpoint.every"]:
        ledger.differences.append(f"The last two checkpoints are kept, where {ledger.peer} keeps all.")
    if not ledger.settings.get("train.eval_every"):
        return
    keeps_best = ledger.copy("checkpoint.keep_best", flag)
    if ledger.copy("evaluation.patience", count) or keeps_best:
        reason = "Only the held-out loss converts. Set evaluation.metrics and evaluation.monitor."
        ledger.only("metric_for_best_model", text, ["loss", "eval_loss"], reason)
        ledger.only("greater_is_better", flag, [False], reason)
    if keeps_best:
        ledger.differences.append("The best checkpoint is exported to best_model/, beside the last one in model/.")


def sharding(ledger: Ledger) -> None:
    names = [name for name in NAMES["parallel.shard"].of(ledger.peer) if as_spelt(ledger.given.get(name))]
    if names:
        ledger.set("parallel.shard", True, *names)
    if "deepspeed" in names:
        ledger.assumptions.append("FSDP2 stands in for DeepSpeed, whose file is taken to follow this config's values.")


def logger(ledger: Ledger, wanted: dict[str, list[str]]) -> None:
    """`wanted` maps each tracker that the config asks for to the keys that do so."""
    chosen = next((name for name in _LOGGERS if name in wanted), "local")
    if chosen != "local":
        ledger.set("logger", chosen, *wanted[chosen])
    for name in sorted(wanted.keys() - {chosen, "none"}):
        reason = f"A run has one tracker, of {', '.join(_LOGGERS)}, so {name!r:.40} gets nothing."
        ledger.ignore(reason, *wanted[name])
    if chosen in ("wandb", "mlflow"):
        ledger.copy("logger.run_name", text)


def reporting(ledger: Ledger) -> None:
    logger(ledger, {name: ["report_to"] for name in ledger.get("report_to", words, [])})
