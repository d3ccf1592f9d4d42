# Gemma 4 E2B with LoRA. Its vision and audio towers go into the export unchanged.
defaults:
  - override /model: gemma4_e2b
  - override /dataset: sample

lora:
  rank: 16

optimizer:
  lr: 2.0e-4

export:
  dtype: base
