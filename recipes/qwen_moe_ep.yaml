# Qwen3-30B-A3B fully fine-tuned on one node of eight 80 GB GPUs, each with an eighth of the experts.
# To see what it takes, add train.dry_run=true train.device_memory=79 parallel.dp=8.
defaults:
  - override /model: qwen3_30b_a3b
  - override /dataset: sample

dataset:
  max_length: 4096

parallel:
  shard: true
  ep: 8

objective:
  balance_weight: 1.0e-3  # the model's own router_aux_loss_coef

train:
  batch_size: 128

optimizer:
  lr: 1.0e-5

export:
  dtype: base
