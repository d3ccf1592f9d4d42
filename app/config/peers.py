"""These tables hold other trainers' names for Spanloom's settings.

They serve `spanloom convert`, the hints for unknown keys and the table in docs/migrating.md.
"""

from dataclasses import dataclass
from enum import StrEnum


class Peer(StrEnum):
    trl = "TRL"
    axolotl = "Axolotl"
    llama_factory = "LLaMA-Factory"


@dataclass(frozen=True)
class Names:
    """Each field lists names, separated by spaces. Where a config has several, the first one counts."""

    trl: str = ""
    axolotl: str = ""
    llama_factory: str = ""
    others: str = ""
    """These names only get a hint."""
    advice: str = ""
    """The hint says this where the key alone would mislead."""

    def of(self, peer: Peer) -> list[str]:
        return getattr(self, peer.name).split()

    @property
    def all(self) -> list[str]:
        return [*(name for peer in Peer for name in self.of(peer)), *self.others.split()]


def _everywhere(names: str, others: str = "") -> Names:
    return Names(names, names, names, others)


_PER_DEVICE = "per_device_train_batch_size gradient_accumulation_steps"
_STRATEGY = "eval_steps eval_strategy evaluation_strategy"

# A key without a dot is a group.
NAMES = {
    "model.name_or_path": Names(
        "model_name_or_path", "base_model", "model_name_or_path", "pretrained_model_name_or_path model_name model_id"
    ),
    "model.revision": Names("model_revision", "revision_of_model", "model_revision"),
    "model.tokenizer": Names("tokenizer_name_or_path", "tokenizer_config", others="tokenizer_name"),
    "model.trust_remote_code": _everywhere("trust_remote_code"),
    "model.random_init": Names("", "random_init_weights reinit_weights", "train_from_scratch"),
    "model.config": Names("", "overrides_of_model_config model_config"),
    "model.add_tokens": Names("", "tokens", "add_tokens add_special_tokens new_special_tokens"),
    "model.quantize": Names(
        "load_in_4bit", "load_in_4bit", "quantization_bit", "bnb_4bit_quant_type quantization_config"
    ),
    "model.train_vision": Names("", "", "freeze_vision_tower freeze_multi_modal_projector"),
    "lora.rank": Names("lora_r use_peft", "lora_r adapter", "lora_rank finetuning_type", "r peft"),
    "lora.alpha": _everywhere("lora_alpha"),
    "lora.dropout": _everywhere("lora_dropout"),
    "lora.targets": Names(
        "lora_target_modules", "lora_target_modules lora_target_linear", "lora_target", "target_modules"
    ),
    "lora.experts": Names("lora_target_parameters", "lora_target_parameters", others="target_parameters"),
    "lora.use_rslora": Names("use_rslora", "peft_use_rslora", "use_rslora"),
    "lora.use_dora": Names("use_dora", "peft_use_dora", "use_dora"),
    "lora.modules_to_save": Names("lora_modules_to_save", "lora_modules_to_save", "additional_target"),
    "lora.start_from": Names("", "lora_model_dir", "adapter_name_or_path"),
    "dataset.path": Names(
        "dataset_name datasets",
        "datasets pretraining_dataset",
        "dataset dataset_dir",
        "data_files data_path train_file",
    ),
    "dataset.config_name": Names("dataset_config"),
    "dataset.split": Names("dataset_train_split", others="train_split"),
    "dataset.eval_split": Names(
        "dataset_test_split test_split_size", "val_set_size", "val_size", "test_split validation_split"
    ),
    "dataset.eval_sets": Names("", "test_datasets", "eval_dataset"),
    "dataset.blend": Names("", "", "interleave_probs mix_strategy"),
    "dataset.max_records": Names("", "", "max_samples", "max_train_samples"),
    "dataset.streaming": Names("dataset_streaming streaming", "streaming", "streaming"),
    "dataset.shuffle_buffer": Names("", "", "buffer_size"),
    "dataset.columns.text": Names("dataset_text_field"),
    "dataset.system": Names("", "default_system_message", "default_system", "system_prompt"),
    "dataset.chat_template": Names("chat_template_path", "chat_template_jinja chat_template", "template"),
    "dataset.template_kwargs": Names("", "chat_template_kwargs", "enable_thinking"),
    "dataset.train_on.prompts": Names(
        "assistant_only_loss completion_only_loss",
        "train_on_inputs",
        "train_on_prompt",
        advice="Only the assistant's answers are trained by default. To train on prompts, add "
        "dataset.train_on.prompts=true.",
    ),
    "dataset.train_on.history": Names("", "", "mask_history"),
    "dataset.max_length": Names(
        "max_length max_seq_length", "sequence_len", "cutoff_len", "max_seq_len seq_length seq_len"
    ),
    "dataset.overlong": Names("truncation_mode", "excess_length_strategy", others="truncation"),
    "dataset.image_dir": Names("", "", "media_dir image_dir"),
    "dataset.workers": Names(
        "dataset_num_proc preprocessing_num_workers",
        "dataset_num_proc dataset_processes",
        "preprocessing_num_workers",
        "num_proc",
    ),
    "dataset.transform": Names(others="formatting_func"),
    "objective": Names(
        "loss_type",
        "rl reward_model",
        "stage pref_loss",
        advice="Choose the loss with the objective group, as in objective=dpo.",
    ),
    "objective.beta": Names("beta", "rl_beta dpo_beta orpo_alpha", "pref_beta"),
    "objective.gamma": _everywhere("simpo_gamma"),
    "objective.label_smoothing": Names("", "dpo_label_smoothing", "dpo_label_smoothing", "label_smoothing"),
    "objective.sft_weight": Names("rpo_alpha loss_weights", "rpo_alpha", "pref_ftx"),
    "objective.desirable_weight": Names("desirable_weight", "kto_desirable_weight", "kto_chosen_weight"),
    "objective.undesirable_weight": Names("undesirable_weight", "kto_undesirable_weight", "kto_rejected_weight"),
    "objective.center_weight": Names("center_rewards_coefficient", "center_rewards_coefficient"),
    "objective.teacher": Names("teacher_model_name_or_path"),
    "objective.balance_weight": Names("router_aux_loss_coef", "", "moe_aux_loss_coef"),
    "optimizer": Names(
        "optim",
        "optimizer",
        "optim use_muon",
        advice="Choose optimizer=adamw, adamw8bit or muon, or name another in optimizer._target_.",
    ),
    "optimizer.lr": _everywhere("learning_rate"),
    "optimizer.betas": _everywhere("adam_beta1 adam_beta2"),
    "optimizer.eps": _everywhere("adam_epsilon", "epsilon"),
    "optimizer.weight_decay": _everywhere("weight_decay"),
    "optimizer.max_grad_norm": _everywhere("max_grad_norm", "grad_clip gradient_clipping clip_grad_norm"),
    "optimizer.schedule": Names("lr_scheduler_type", "lr_scheduler", "lr_scheduler_type", "scheduler"),
    "optimizer.warmup_steps": _everywhere("warmup_steps"),
    "optimizer.warmup_ratio": _everywhere("warmup_ratio"),
    "optimizer.min_lr_ratio": Names("", "cosine_min_lr_ratio"),
    "train.batch_size": Names(
        _PER_DEVICE,
        "micro_batch_size gradient_accumulation_steps batch_size",
        _PER_DEVICE,
        "global_batch_size",
        "train.batch_size is the records in a step over all ranks. Spanloom splits a step into micro-batches itself.",
    ),
    "train.batch_tokens": Names(
        "packing",
        "sample_packing",
        "packing neat_packing",
        advice="The default, collator=thd, has no padding. For steps of packed rows, set train.batch_tokens. For rows "
        "of one length, use collator=packed.",
    ),
    "train.epochs": Names("num_train_epochs", "num_epochs", "num_train_epochs"),
    "train.max_steps": _everywhere("max_steps", "steps num_steps train_steps"),
    "train.seed": _everywhere("seed data_seed"),
    "train.shuffle": Names(
        "train_sampling_strategy", "curriculum_sampling", "disable_shuffling train_sampling_strategy"
    ),
    "train.precision": Names(
        "bf16 fp16 dtype torch_dtype",
        "bf16 fp16 bfloat16 float16",
        "bf16 fp16 pure_bf16",
        advice="Use train.precision=bf16 or fp32. A GPU that has bf16 uses it by default.",
    ),
    "train.eval_every": Names(_STRATEGY, f"{_STRATEGY} evals_per_epoch", _STRATEGY),
    "train.activation_checkpointing": Names(others="gradient_checkpointing"),
    "train.offload_activations": Names(others="activation_offloading"),
    "train.compile": Names(others="torch_compile"),
    "checkpoint.every": Names(
        "save_steps save_strategy", "save_steps save_strategy saves_per_epoch", "save_steps save_strategy"
    ),
    "checkpoint.keep": _everywhere("save_total_limit"),
    "checkpoint.keep_best": _everywhere("load_best_model_at_end"),
    "evaluation.metrics": Names(others="compute_metrics"),
    "evaluation.monitor": _everywhere("metric_for_best_model"),
    "evaluation.mode": _everywhere("greater_is_better"),
    "evaluation.patience": Names("", "early_stopping_patience", "early_stopping_steps", "early_stopping"),
    "parallel.shard": Names(
        "fsdp deepspeed", "fsdp fsdp_version deepspeed", "fsdp deepspeed", advice="For FSDP2, add parallel.shard=true."
    ),
    "parallel.cp": Names("", "context_parallel_size sequence_parallel_degree", others="cp_size"),
    "parallel.ep": Names(others="ep_size expert_parallel_size"),
    "parallel.dp": Names(others="num_processes dp_size"),
    "parallel.machines": Names(others="nodes nnodes num_nodes num_machines"),
    "parallel.machine_rank": Names(others="node_rank"),
    "logger": Names(
        "report_to",
        "use_wandb use_mlflow use_tensorboard",
        "report_to",
        advice="Add logger=wandb, logger=tensorboard or logger=mlflow.",
    ),
    "logger.project": Names("", "wandb_project mlflow_experiment_name"),
    "logger.entity": Names("", "wandb_entity"),
    "logger.mode": Names("", "wandb_mode"),
    "logger.run_name": Names("run_name", "wandb_name mlflow_run_name", "run_name"),
    "logger.uri": Names("", "mlflow_tracking_uri"),
    "output_dir": _everywhere("output_dir"),
}

# Each reason maps to the settings that need no key here. A star stands for any ending.
NOT_NEEDED = {
    "Spanloom chooses the attention kernel itself. routes.attention names another.": """attn_implementation attention
        flash_attention flash_attn flash_attn_* flex_attention sdp_attention xformers_attention eager_attention
        flash_optimum ring_attn_func heads_k_stride""",
    "Liger's kernels are used by default on a GPU. train.kernels=false turns all kernels off.": """use_liger_kernel
        use_liger enable_liger_kernel liger_* cut_cross_entropy chunked_cross_entropy* lora_mlp_kernel lora_qkv_kernel
        lora_o_kernel lora_embedding_kernel use_unsloth unsloth_* use_kernels experts_implementation""",
    "Spanloom chooses what to recompute, offload and compile, none of which changes the step.": """torch_compile*
        gradient_checkpointing* activation_checkpointing* activation_offloading disable_gradient_checkpointing
        use_unsloth_gc use_reentrant_gc tiled_mlp* auto_find_batch_size torch_empty_cache_steps gc_steps""",
    "Evaluation is split into micro-batches as training is, so it needs no batch size.": """per_device_eval_batch_size
        eval_batch_size eval_accumulation_steps eval_packing eval_sample_packing eval_do_concat_batches
        prediction_loss_only batch_eval_metrics eval_use_gather_object""",
    "The default, collator=thd, has no padding.": """padding_free pad_to_multiple_of pad_to_sequence_len pad_token
        padding_value batch_flattening ignore_pad_token_for_loss sample_packing_eff_est sample_packing_group_size
        sample_packing_bin_size total_num_tokens multipack_real_batches""",
    "Every step is logged to metrics.jsonl, and report.html has the curves.": """logging_steps logging_strategy
        logging_first_step logging_dir logging_nan_inf_filter log_level log_level_replica log_on_each_node disable_tqdm
        plot_loss include_num_input_tokens_seen include_tokens_per_second include_effective_tokens_per_second
        include_tkps skip_memory_metrics""",
    "A run resumes by itself from its output_dir.": """resume auto_resume_from_checkpoints overwrite_output_dir
        restore_callback_states_from_checkpoint""",
    "A checkpoint has all that a resume needs, and the export is in safetensors.": """save_only_model save_safetensors
        save_on_each_node enable_jit_checkpoint""",
    "Held-out data is evaluated before the first step and after the last.": "eval_on_start do_eval",
    "Tokens are stored under dataset.cache_dir, by the contents of the data.": """dataset_prepared_path overwrite_cache
        preprocessing_batch_size dataset_keep_in_memory""",
    "Spanloom loads batches on a thread of its own, and reads only the columns that it needs.": """remove_unused_columns
        dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor
        dataloader_in_order dataloader_multiprocessing_context label_names""",
    "Spanloom starts the ranks and places the model itself.": """ddp_* fsdp_config local_rank device_map max_memory
        gpu_memory_limit low_cpu_mem_usage lora_on_cpu use_ray ray_* resources_per_worker placement_strategy
        dp_shard_size dp_replicate_size accelerate_config num_machines ignore_bias_buffers use_cache
        average_tokens_across_devices""",
    "The model's own files give its classes.": """model_type type_of_model tokenizer_type processor_type
        tokenizer_use_fast use_fast_tokenizer is_*_derived_model lora_fan_in_fan_out lora_task_type resize_vocab""",
    "Trained weights and gradient sums are in fp32, whatever train.precision is.": """tf32 upcast_layernorm
        upcast_lmhead_output embeddings_skip_upcast bf16_full_eval fp16_full_eval bnb_4bit_quant_storage
        bnb_4bit_compute_dtype""",
    "The reference's log-probabilities are always computed before the run.": """precompute_ref_log_probs
        precompute_ref_batch_size""",
    "The stop token is the one that the chat template writes.": "eot_tokens",
    "The hub's client takes its token and its cache from HF_TOKEN and HF_HOME.": """hf_use_auth_token hf_hub_token
        cache_dir""",
    "Every key is checked.": "strict",
}
