# Qwen3-8B with a LoRA adapter on NF4 weights, for a GPU of 10 GiB or more. Needs spanloom[nf4].
defaults:
  - override /model: qwen3_8b
  - override /dataset: sample

model:
  quantize: nf4

lora:
  rank: 16

optimizer:
  lr: 2.0e-4

export:
  dtype: base
