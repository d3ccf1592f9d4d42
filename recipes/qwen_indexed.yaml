# Qwen3-0.6B on conversations in Megatron's .bin and .idx. Set dataset.path; for documents, add dataset.plain_text=true.
defaults:
  - override /model: qwen3_0_6b
  - override /dataset: indexed
  - override /collator: thd
  - override /objective: sft

optimizer:
  lr: 2.0e-5
