# Qwen3-30B-A3B on the Tulu 3 mixture, for two or more nodes of eight 80 GB GPUs.
# Add train.dry_run=true to see what your own layout needs.
defaults:
  - override /model: qwen3_30b_a3b
  - override /dataset: tulu3  # shuffled with seed 42; its first 128 records are held out
  - override /collator: thd

dataset:
  max_length: 4096

collator:
  max_tokens: 32768

parallel:
  cp: 2
  shard: true

objective:
  balance_weight: 1.0e-3  # the model's own router_aux_loss_coef

train:
  batch_size: 256
  activation_checkpointing: true
  eval_every: 200

optimizer:
  lr: 1.0e-5

checkpoint:
  every: 200
