# Qwen3.5-4B with LoRA. On a GPU, install spanloom[hybrid] for its fused kernels.
defaults:
  - override /model: qwen3_5_4b
  - override /dataset: sample

lora:
  rank: 16

optimizer:
  lr: 2.0e-4

export:
  dtype: base
