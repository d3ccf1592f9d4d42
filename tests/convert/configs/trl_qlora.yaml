model_name_or_path: base
dtype: float32
datasets:
  - path: json
    data_files: data/completions.jsonl
test_split_size: 0.2
output_dir: runs/trl-qlora
use_peft: true
lora_r: 4
lora_target_modules: all-linear
load_in_4bit: true
use_bnb_nested_quant: true
learning_rate: 2.0e-4
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs:
  min_lr_rate: 0.1
warmup_ratio: 0.1
num_train_epochs: 0.5
per_device_train_batch_size: 4
optim: paged_adamw_32bit
eval_strategy: epoch
save_strategy: no
