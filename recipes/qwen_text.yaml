# Qwen3-0.6B goes on pretraining: documents packed into full rows, and isolated. Set dataset.path.
defaults:
  - override /model: qwen3_0_6b
  - override /dataset: text
  - override /collator: packed
  - override /objective: sft

train:
  batch_tokens: 16384

optimizer:
  lr: 2.0e-5
