# Qwen3-0.6B on raw text, with random spans that it reads in both directions. Set dataset.path.
defaults:
  - override /model: qwen3_0_6b
  - override /dataset: text
  - override /collator: packed
  - override /objective: semi_causal

train:
  batch_tokens: 16384

optimizer:
  lr: 2.0e-5
