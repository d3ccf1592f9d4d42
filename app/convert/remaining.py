"""Account for the keys that no translation took. A key that is in none of these tables changes the result."""

from app.config.peers import NAMES, NOT_NEEDED
from app.config.suggestions import reason_for, suggestion
from app.convert.ledger import Ledger
from app.convert.reading import as_spelt

_HARMLESS = {
    "Spanloom uploads nothing. Use `hf upload` on the export.": "push_to_hub hub_* push_dataset_to_hub",
    "Spanloom has no such logging.": """project trackio_* use_comet comet_* use_swanlab swanlab_* wandb_* mlflow_*
        hf_mlflow_log_artifacts use_otel_metrics otel_* profiler_steps* debug print_param_status""",
    "Spanloom scores generated answers by evaluation.metrics.": """eval_table_size eval_max_new_tokens compute_accuracy
        do_causal_lm_eval eval_causal_lm_metrics predict_with_generate do_predict generate_during_eval eval_num_beams
        include_for_metrics eval_on_each_dataset eval_delay eval_sequence_len""",
    "It only tunes a feature that has a key of its own.": """ref_model_mixup_alpha ref_model_sync_steps
        loraplus_lr_embedding length_column_name""",
    "Spanloom sets no threshold on the loss.": "loss_watchdog_*",
    "Spanloom saves at checkpoint.every and after the last step.": "save_first_step",
    "Spanloom does not train on video or audio, and refuses records that have them.": "video_* audio_*",
    "Spanloom uses the GPUs that CUDA_VISIBLE_DEVICES leaves it.": "use_cpu no_cuda",
}
# These features are off where their value is false or 0.
_FEATURES = {
    "Spanloom has no 8-bit weights. Leave them unquantized, or add model.quantize=nf4.": "load_in_8bit",
    "Spanloom trains adapters on plain or NF4 weights only.": "gptq qat fp8 quantization",
    "Spanloom adds no noise to the embeddings.": "neftune_noise_alpha",
    "Spanloom's cross-entropy is the plain one. docs/extending.md shows how to write an objective.": """use_dft_loss
        label_smoothing_factor""",
    "Spanloom has no such variant of the preference loss.": """use_weighting dpo_use_weighting sync_ref_model ld_alpha
        reference_free pref_bco_weight dpo_norm_loss alpha seq_kd process_reward_model""",
    "The reference is the model that the run starts from.": "ref_model ref_model_adapters ref_model_quant*",
    "Spanloom has no such variant of LoRA.": """loraplus_lr_ratio pissa_init pissa_convert relora* peft use_llama_pro
        create_new_adapter peft_layer_replication""",
    "Spanloom has no such optimizer. optimizer._target_ names another.": """use_galore use_apollo use_badam
        use_adam_mini optim_args optim_target_modules""",
    "All weights have one learning rate, on one of Spanloom's schedules.": """embedding_lr embedding_lr_scale lr_groups
        lr_quadratic_warmup cosine_constant_lr_ratio""",
    "To form steps of records of like length, set train.bucket_records.": "group_by_length",
    "An epoch's last step is trained even if it is short.": "dataloader_drop_last",
    "A resumed run goes on where its data stopped.": "ignore_data_skip",
    "Spanloom keeps duplicates. The preview lists them.": "dataset_exact_deduplication",
    "Spanloom cannot resume another trainer's checkpoint. Set model.name_or_path to it.": "resume_from_checkpoint",
    "Name the parameters that do not train in model.freeze.": "unfrozen_parameters freeze_language_model",
    "Spanloom does not change a model's layers. model.config changes its config.": """rope_scaling s2_attention
        shift_attn mixture_of_depths resize_token_embeddings_to_32x shrink_embeddings""",
    "A sample has one limit, dataset.max_length.": "max_completion_length max_target_length min_sample_len",
    "Spanloom packs shuffled records, unless train.shuffle=false.": "sample_pack*_sequentially",
    "Set the image processor's own options in dataset.image_options.": "image_size image_resize_algorithm",
    "Write it as a YAML mapping.": "special_tokens lr_scheduler_kwargs bnb_config_kwargs model_init_kwargs trl",
    "Spanloom prepares the data itself. For rows of tokens, use dataset=indexed.": "dataset_kwargs",
    "Spanloom's own settings for the ranks are under parallel.": "accelerator_config parallelism_config",
    "Set these variables in the shell that starts the run.": "env",
    "Backward passes on a GPU agree to rounding only.": "full_determinism",
}


def account_for_the_rest(ledger: Ledger) -> None:
    own_names = {name for names in NAMES.values() for name in names.of(ledger.peer)}
    for name in [name for name in ledger.given if name not in ledger.entries]:
        feature = reason_for(name, _FEATURES)
        is_off = as_spelt(ledger.given[name]) in (None, False, "", "none", [], {})
        if reason := reason_for(name, NOT_NEEDED):
            ledger.skip(reason, name)
        elif is_off and (feature or reason_for(name, _HARMLESS)):
            ledger.skip("It is off.", name)
        elif name in own_names:
            ledger.skip("It has no effect beside the other settings." if ledger.has(name) else "It is empty.", name)
        elif reason := reason_for(name, _HARMLESS):
            ledger.ignore(reason, name)
        elif feature:
            ledger.refuse(feature, name)
        elif not ledger.has(name):
            ledger.ignore("It is empty, and is taken to have no effect.", name)
        else:
            hint = "" if "." in name else suggestion(name) or ""
            ledger.refuse(f"Spanloom does not know this key of {ledger.peer}. {hint}".strip(), name)
