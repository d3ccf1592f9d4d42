"""What a user probably meant by a key that does not exist."""

import difflib
from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from app.config.schema import Config

# The names of TRL, transformers and peft, and other common ones, with the key that does the same here.
_SAME_AS = {
    "optimizer.lr": "learning_rate",
    "optimizer.schedule": "lr_scheduler_type lr_scheduler scheduler",
    "optimizer.betas": "adam_beta1 adam_beta2",
    "optimizer.eps": "adam_epsilon epsilon",
    "optimizer.max_grad_norm": "grad_clip gradient_clipping clip_grad_norm",
    "optimizer._target_": "optim",
    "train.epochs": "num_train_epochs num_epochs",
    "train.max_steps": "steps num_steps train_steps",
    "train.eval_every": "eval_steps eval_strategy evaluation_strategy",
    "train.activation_checkpointing": "gradient_checkpointing",
    "train.compile": "torch_compile",
    "train.seed": "data_seed",
    "checkpoint.every": "save_steps save_strategy",
    "checkpoint.keep": "save_total_limit",
    "checkpoint.keep_best": "load_best_model_at_end",
    "model.name_or_path": "model_name_or_path pretrained_model_name_or_path model_name model_id base_model",
    "model.revision": "model_revision",
    "model.tokenizer": "tokenizer_name tokenizer_name_or_path",
    "model.quantize": "load_in_4bit bnb_4bit_quant_type quantization_config",
    "train.offload_activations": "activation_offloading",
    "evaluation.metrics": "compute_metrics",
    "evaluation.monitor": "metric_for_best_model",
    "evaluation.mode": "greater_is_better",
    "evaluation.patience": "early_stopping_patience early_stopping",
    "parallel.ep": "ep_size expert_parallel_size",
    "lora.experts": "target_parameters lora_target_parameters",
    "lora.rank": "r lora_r lora_rank use_peft peft",
    "lora.alpha": "lora_alpha",
    "lora.dropout": "lora_dropout",
    "lora.targets": "target_modules lora_target_modules",
    "dataset.path": "dataset_name data_files data_path train_file",
    "dataset.config_name": "dataset_config",
    "dataset.split": "dataset_train_split train_split",
    "dataset.eval_split": "dataset_test_split test_split validation_split",
    "dataset.max_length": "max_seq_length max_seq_len seq_length seq_len sequence_len cutoff_len",
    "dataset.max_records": "max_samples max_train_samples",
    "dataset.chat_template": "chat_template_path",
    "dataset.template_kwargs": "chat_template_kwargs",
    "dataset.columns.text": "dataset_text_field",
    "dataset.workers": "dataset_num_proc num_proc",
    "dataset.transform": "formatting_func",
    "dataset.overlong": "truncation_mode truncation",
    "objective.balance_weight": "router_aux_loss_coef",
    "parallel.cp": "cp_size context_parallel_size",
    "parallel.dp": "num_processes dp_size",
    "parallel.machines": "nodes nnodes num_nodes num_machines",
    "parallel.machine_rank": "node_rank",
}
# Those that have no key of their own here.
_ADVICE = {
    "train.batch_size is the records in a step over all ranks. Spanloom splits a step into micro-batches itself.": (
        "per_device_train_batch_size gradient_accumulation_steps micro_batch_size global_batch_size"
    ),
    "Evaluation is split into micro-batches as training is, so it needs no batch size.": "per_device_eval_batch_size",
    "Use train.precision=bf16 or fp32. A GPU that has bf16 uses it by default.": "bf16 fp16 dtype torch_dtype",
    "The default, collator=thd, has no padding. For rows of one length, use collator=packed.": "packing padding_free",
    "Only the assistant's answers are trained by default. To train on prompts, add dataset.train_on.prompts=true.": (
        "assistant_only_loss completion_only_loss train_on_inputs"
    ),
    "For FSDP2, add parallel.shard=true.": "fsdp deepspeed",
    "Add logger=wandb, logger=tensorboard or logger=mlflow.": "report_to",
    "Every step is logged to metrics.jsonl.": "logging_steps",
    "A run resumes by itself from its output_dir.": "resume_from_checkpoint resume",
    "Spanloom chooses the attention kernel itself. routes.attention names another.": "attn_implementation",
    "Liger's kernels are used by default on a GPU. train.kernels=false turns all kernels off.": "use_liger_kernel",
    "Choose the loss with objective=sft or objective=dpo.": "loss_type",
}


def schema_keys(section: Any = Config, prefix: str = "") -> Iterator[str]:
    """The dotted name of every setting."""
    for field in fields(section):
        if is_dataclass(field.type):
            yield from schema_keys(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name


def unknown_key(key: str, neighbours: Sequence[str] = ()) -> str:
    """The message for a key that does not exist. `neighbours` are valid keys that the schema does not list."""
    return f"There is no key {key}. {suggestion(key, neighbours) or 'docs/configuration.md lists the keys.'}"


def suggestion(key: str, neighbours: Sequence[str] = ()) -> str | None:
    """A known name from another trainer, the same name in another group, or a similar spelling, in that order."""
    name, keys = key.rpartition(".")[2], list(schema_keys())
    for advice, names in _ADVICE.items():
        if name in names.split():
            return advice
    found = [own for own, names in _SAME_AS.items() if name in names.split()]
    found = found or [own for own in keys if own.rpartition(".")[2] == name]
    if not found:
        # A shared group name would make any two keys look alike, so the last parts are compared alone.
        group = key.rpartition(".")[0]
        siblings = [own for own in (*neighbours, *keys) if own.rpartition(".")[0] == group]
        by_name = {own.rpartition(".")[2]: own for own in (*keys, *siblings)}
        found = [by_name[close] for close in difflib.get_close_matches(name, by_name, n=1, cutoff=0.75)]
    return f"Did you mean {' or '.join(found)}?" if found else None
