# GPT-OSS-20B with LoRA on its attention. It is dequantized, and exported in bf16.
defaults:
  - override /model: gpt_oss_20b
  - override /dataset: sample

lora:
  rank: 16

optimizer:
  lr: 2.0e-4

export:
  dtype: base
