# SmolLM2-135M-Instruct learns to call a drone's functions. docs/tutorial.md goes through it.
defaults:
  - override /model: smollm2_135m
  - override /dataset: chat

dataset:
  chat_template: examples/tools.jinja
  shuffle_seed: 42
  split: train[24:]
  eval_split: train[:24]

train:
  batch_size: 16
  epochs: 5
  eval_every: 5
  show_answers: 0

optimizer:
  lr: 2.0e-4

evaluation:
  metrics: [tool_call]
