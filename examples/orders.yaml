# SmolLM2-135M-Instruct half learns the bundled sample from 64 records. docs/tutorial.md goes on from there.
defaults:
  - override /model: smollm2_135m
  - override /dataset: chat

dataset:
  path: bundled:orders
  split: train[64:128]
  eval_path: bundled:orders
  eval_split: train[:64]

train:
  batch_size: 8
  show_answers: 0

optimizer:
  lr: 1.0e-4

evaluation:
  metrics: [exact_match]
