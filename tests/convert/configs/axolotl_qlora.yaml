base_model: base
load_in_8bit: false
load_in_4bit: true
strict: false
datasets:
  - path: data/alpaca.jsonl
    type: alpaca
val_set_size: 0.25
output_dir: runs/axolotl-qlora
adapter: qlora
lora_model_dir:
lora_r: 4
lora_alpha: 2
lora_dropout: 0.05
lora_target_linear: true
sequence_len: 400
micro_batch_size: 3
gradient_accumulation_steps: 2
num_epochs: 1
learning_rate: 0.0002
lr_scheduler: cosine
warmup_steps: 1
train_on_inputs: false
group_by_length: false
resume_from_checkpoint:
loss_watchdog_threshold: 5.0
special_tokens:
