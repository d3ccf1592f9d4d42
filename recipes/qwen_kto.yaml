# Qwen3-0.6B with KTO, on answers that are labelled desirable or not. Set dataset.path.
defaults:
  - override /model: qwen3_0_6b
  - override /dataset: feedback
  - override /objective: kto

train:
  batch_size: 32
