# Nemotron 3 Nano with LoRA. On GPUs, install spanloom[hybrid], and add parallel.shard=true if one cannot hold it.
defaults:
  - override /model: nemotron3_nano
  - override /dataset: sample

lora:
  rank: 16

optimizer:
  lr: 2.0e-4

export:
  dtype: base
