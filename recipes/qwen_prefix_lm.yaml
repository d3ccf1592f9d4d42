# Qwen3-0.6B as a prefix language model: it reads each prompt in both directions.
defaults:
  - override /model: qwen3_0_6b
  - override /dataset: sample
  - override /collator: thd
  - override /objective: prefix_lm

optimizer:
  lr: 5.0e-5
