# A classifier from Qwen3-0.6B, on labelled texts or conversations. Set dataset.path.
defaults:
  - override /model: qwen3_0_6b
  - override /dataset: labelled
  - override /objective: classify

train:
  epochs: 3
