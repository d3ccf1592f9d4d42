# What `make train` runs: SmolLM2-135M-Instruct learns the bundled sample on a CPU in minutes.
defaults:
  - override /model: smollm2_135m
  - override /dataset: sample
  - override /collator: thd

train:
  batch_size: 8
  max_steps: 30

optimizer:
  lr: 2.0e-4

evaluation:
  metrics: [exact_match]
