# Qwen3-0.6B on preference pairs, each prompt computed once. Set dataset.path.
defaults:
  - override /model: qwen3_0_6b
  - override /dataset: preference
  - override /collator: thd
  - override /objective: dpo

collator:
  max_tokens: 4096

optimizer:
  lr: 1.0e-6
