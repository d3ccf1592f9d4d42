"""This module cross-checks the settings of a whole config."""

import math
from dataclasses import replace

from app.arithmetic import round_up
from app.config.execution import ROUTES
from app.config.schedule import EPOCH, Interval, epoch_count
from app.config.schema import (
    CONFIG_VERSION,
    Config,
    Head,
    Layout,
    Logger,
    LoggerConfig,
    LoraConfig,
    Objective,
    Optimizer,
    ParallelConfig,
    Schedule,
)
from app.config.sources import DataSources
from app.config.validation.dataset import validate_dataset
from app.config.validation.evaluation import validate_evaluation, validate_export, validate_monitoring
from app.config.validation.keys import check_least, check_options, first_changed
from app.messages import UserError

# Each key is listed under the least value that it takes.
_LEAST = {
    0: """parallel.machine_rank objective.balance_weight optimizer.lr optimizer.weight_decay optimizer.warmup_steps
        train.seed train.show_answers train.price_per_gpu_hour preview.samples preview.record""",
    1: """collator.max_tokens collator.pad_to_multiple parallel.dp parallel.cp parallel.ep parallel.machines
        parallel.timeout lora.rank checkpoint.keep train.bucket_records train.batch_multiple
        train.batch_size train.max_steps train.recompute_layers""",
    2: "collator.pad_to_length train.batch_tokens train.row_tokens",
}
_LOGGERS_OF_KEY = {
    **dict.fromkeys(("project", "group", "run_name"), (Logger.wandb, Logger.mlflow)),
    **dict.fromkeys(("entity", "mode"), (Logger.wandb,)),
    "uri": (Logger.mlflow,),
}


def validate(config: Config) -> None:
    if config.version != CONFIG_VERSION:
        raise UserError(
            f"This config has version {config.version}, and this Spanloom reads version {CONFIG_VERSION}. "
            "Upgrade Spanloom."
        )
    check_least(config, {key: least for least, keys in _LEAST.items() for key in keys.split()}, "")
    _check_run_length(config)
    validate_dataset(config.dataset)
    sources = DataSources.of(config.dataset)  # checks each source of a blend
    for group in ("collator", "optimizer"):
        check_options(getattr(config, group), group)
    _check_batching(config)
    _check_optimizer(config)
    _check_parallel(config.parallel)
    _check_lora(config)
    if config.objective._target_ is not None and config.objective.name is not Objective.sft:
        raise UserError(f"objective._target_ and objective={config.objective.name} are both set. Remove one.")
    _check_dynamic_batches(config)
    _check_logger(config.logger)
    _check_routes(config)
    validate_evaluation(config.evaluation, config.generation.reward)
    validate_export(config.export)
    if config.train.eval_every and not sources.held_out:
        raise UserError(
            "train.eval_every is set, but nothing is held out. Set dataset.eval_split or "
            "dataset.eval_path, or train.eval_every=null."
        )
    if config.checkpoint.keep_best and not config.train.eval_every:
        raise UserError(
            "checkpoint.keep_best needs periodic evaluation. Add train.eval_every=100, or another interval."
        )
    if config.train.device_memory is not None and not 0 < config.train.device_memory < math.inf:
        raise UserError(f"train.device_memory is {config.train.device_memory}. Set it to one device's GiB, such as 80.")
    if config.train.offload_activations and config.train.activation_checkpointing is False:
        raise UserError("train.offload_activations needs checkpointing. Add train.activation_checkpointing=true.")
    for key in ("recompute_layers", "recompute_attention"):
        if getattr(config.train, key) is not None and config.train.activation_checkpointing is False:
            raise UserError(f"train.{key} needs activation checkpointing, which is off. Add train.{key}=null.")
    if not all(token.strip() for token in config.model.add_tokens or ()):
        raise UserError("model.add_tokens holds an empty token. Remove it.")


def validate_training(config: Config) -> None:
    """Make the checks that a preview does not need: the run must have an end, and the metric that it monitors."""
    validate_monitoring(config, held_out=bool(DataSources.of(config.dataset).held_out))
    if config.dataset.streaming and config.train.max_steps is None:
        raise UserError("A streamed data set has no known length. Set train.max_steps.")


def _check_run_length(config: Config) -> None:
    epoch_count(config.train.epochs)
    for key, value in (("train.eval_every", config.train.eval_every), ("checkpoint.every", config.checkpoint.every)):
        Interval.of(value, key)
        if value == EPOCH and config.dataset.streaming:
            raise UserError(
                f"{key} is {EPOCH}, and a stream's steps do not end with its epochs. Set it to a number of steps such "
                "as 100, or to a share of the run such as 0.25."
            )


def _check_routes(config: Config) -> None:
    for part, routes in ROUTES.items():
        if (route := getattr(config.routes, part)) not in (None, *routes):
            raise UserError(f"routes.{part} is {route!r}. It must be one of: {', '.join(routes)}.")
    if config.routes.head is not None and config.model.head is Head.stock:
        raise UserError("routes.head is for the chunked head, and model.head is stock. Add routes.head=null.")


def _check_batching(config: Config) -> None:
    collator, train, longest = config.collator, config.train, config.dataset.max_length or 2
    if train.batch_size is not None and train.batch_tokens is not None:
        raise UserError(
            "train.batch_size and train.batch_tokens are both set. "
            "Add train.batch_size=null or train.batch_tokens=null."
        )
    if collator.layout is Layout.bshd and collator.share_prefixes:
        raise UserError("collator=bshd cannot share prefixes. Add collator.share_prefixes=false, or collator=thd.")
    padding_key = first_changed(collator, "padding_side", "pad_to_length", "pad_to_multiple")
    if padding_key and collator.layout is not Layout.bshd:
        raise UserError(f"collator.{padding_key} does not apply to {collator.layout}. Add collator=bshd.")
    if collator.pad_to_length is not None and collator.pad_to_length % collator.pad_to_multiple:
        raise UserError(
            "collator.pad_to_length is not a multiple of collator.pad_to_multiple. Add collator.pad_to_multiple=1."
        )

    packed = collator.layout is Layout.packed
    if packed and collator.budget < config.parallel.cp:
        raise UserError(f"A packed row needs a token for each CP rank. Add collator.max_tokens={config.parallel.cp}.")
    rows = {
        "collator.pad_to_length": collator.pad_to_length,
        "collator.max_tokens": collator.budget if packed else None,
        "train.row_tokens": train.row_tokens,
    }
    for key, row in rows.items():
        if row is not None and row < longest:
            raise UserError(
                f"A sample of dataset.max_length={longest} tokens would not fit a row of {key}={row}. "
                f"Add dataset.max_length={row} or {key}={longest}."
            )
    if train.row_tokens is not None and train.batch_tokens is None:
        raise UserError("train.row_tokens needs train.batch_tokens. Set that, or train.row_tokens=null.")
    for key in ("collator.max_tokens", "train.row_tokens"):
        row = rows[key]
        if row is not None and train.batch_tokens is not None and train.batch_tokens % row:
            raise UserError(
                f"train.batch_tokens={train.batch_tokens} is not a whole number of rows of {key}={row}. "
                f"Add train.batch_tokens={round_up(train.batch_tokens, row)}."
            )


def _check_dynamic_batches(config: Config) -> None:
    train, longest = config.train, config.dataset.max_length or 2
    if train.bucket_records is None:
        if train.batch_multiple > 1:
            raise UserError("train.batch_multiple needs length bucketing. Add train.bucket_records=4096.")
    elif train.batch_tokens is None or train.row_tokens is not None:
        raise UserError(
            "train.bucket_records makes steps by token count. Set train.batch_tokens, and train.row_tokens=null."
        )
    elif train.batch_tokens < train.batch_multiple * longest:
        raise UserError(
            f"{train.batch_multiple} rows of dataset.max_length={longest} tokens would not fit a step. "
            f"Add train.batch_tokens={train.batch_multiple * longest}, or lower dataset.max_length."
        )


def _check_optimizer(config: Config) -> None:
    optimizer = config.optimizer
    if optimizer._target_ is not None and optimizer.name is not Optimizer.adamw:
        raise UserError(f"optimizer._target_ and optimizer={optimizer.name} are both set. Remove one.")
    for key in ("warmup_ratio", "min_lr_ratio"):
        if not 0 <= getattr(optimizer, key) <= 1:
            raise UserError(f"optimizer.{key} is {getattr(optimizer, key)}. Set it between 0 and 1.")
    if len(optimizer.betas) != 2 or not all(0 <= beta < 1 for beta in optimizer.betas):
        raise UserError("optimizer.betas takes two numbers below 1, as in 'optimizer.betas=[0.9,0.95]'.")
    if not 1e-37 < optimizer.eps < math.inf:  # any smaller is 0 in fp32
        raise UserError(
            f"optimizer.eps is {optimizer.eps}. A weight with no gradient would then be divided by 0. "
            "Set it to a small positive number, such as 1e-8."
        )
    if optimizer.max_grad_norm is not None and not optimizer.max_grad_norm > 0:
        raise UserError("optimizer.max_grad_norm must be positive. To turn clipping off, set it to null.")
    if optimizer.schedule is Schedule.constant and optimizer.min_lr_ratio:
        raise UserError("A constant learning rate does not decay. Add optimizer.min_lr_ratio=0.")
    if not 0 < optimizer.decay_ratio <= 1:
        raise UserError(f"optimizer.decay_ratio is {optimizer.decay_ratio}. Set it above 0, and to 1 at most.")
    if optimizer.schedule is not Schedule.wsd and first_changed(optimizer, "decay_ratio"):
        raise UserError(
            f"optimizer.decay_ratio does not apply to the {optimizer.schedule} schedule. Add optimizer.schedule=wsd, "
            "or remove it."
        )


def _check_logger(logger: LoggerConfig) -> None:
    for key, loggers in _LOGGERS_OF_KEY.items():
        if logger.name not in loggers and first_changed(logger, key):
            raise UserError(
                f"logger.{key} does not apply to logger={logger.name}. Add logger={loggers[0]}, or remove it."
            )


def _check_parallel(parallel: ParallelConfig) -> None:
    if parallel.shard_within_machine and not parallel.shard:
        raise UserError("parallel.shard_within_machine (HSDP) needs FSDP. Add parallel.shard=true.")
    if parallel.ep > 1 and not parallel.shard:
        raise UserError("parallel.ep (expert parallelism) needs FSDP. Add parallel.shard=true.")
    if parallel.machine_rank is not None and parallel.machine_rank >= (parallel.machines or 1):
        raise UserError(
            f"parallel.machine_rank counts from 0, and is {parallel.machine_rank}. "
            f"Lower it, or add parallel.machines={parallel.machine_rank + 1}."
        )


def _check_lora(config: Config) -> None:
    lora = config.lora
    usual = LoraConfig(merge=lora.merge) if config.export.run else LoraConfig()  # a run has its own rank
    if lora.rank is None and replace(lora, dropout=lora.dropout or None) != usual:
        raise UserError("The lora.* settings need a rank. Add lora.rank=16, or remove them.")
    if lora.alpha is not None and not 0 < lora.alpha < math.inf:
        raise UserError(f"lora.alpha is {lora.alpha}. Set it to a positive number.")
    if not 0 <= (lora.dropout or 0) < 1:
        raise UserError(f"lora.dropout is {lora.dropout}. Set it to 0 or more, and below 1.")
    if lora.targets == []:
        raise UserError("lora.targets is empty. For every linear layer, add lora.targets=null.")
    if lora.rank is not None and config.model.random_init and not lora.merge:
        raise UserError("With model.random_init, the adapter alone could not be loaded. Add lora.merge=true.")
    if lora.experts and lora.dropout:
        raise UserError("peft cannot load an adapter that has both lora.experts and dropout. Add lora.dropout=0.")
    if lora.rank is None and config.model.quantize is not None:
        raise UserError("Quantized weights cannot be trained, so model.quantize needs an adapter. Add lora.rank=16.")
    if lora.rank is not None and config.model.freeze:
        raise UserError("model.freeze is for full fine-tuning. Under LoRA, lora.targets chooses the layers that train.")
