# SmolVLM-256M-Instruct learns questions about pictures, on a CPU. Set dataset.path; examples/receipts.py draws some.
defaults:
  - override /model: smolvlm_256m
  - override /dataset: chat

dataset:
  eval_split: train[:24]
  image_options:
    do_image_splitting: false  # one tile of 64 tokens for each picture, in place of up to 17

lora:
  rank: 16

optimizer:
  lr: 1.0e-3

train:
  batch_size: 8
  shuffle: false  # the questions about one picture stay in one step, which then encodes it once

evaluation:
  metrics: [exact_match]
