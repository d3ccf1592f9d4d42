# Qwen3-8B with a LoRA adapter on every linear layer. model/ gets the merged weights, and adapter/ the adapter.
defaults:
  - override /model: qwen3_8b
  - override /dataset: sample
  - override /collator: thd

lora:
  rank: 16

optimizer:
  lr: 2.0e-4
