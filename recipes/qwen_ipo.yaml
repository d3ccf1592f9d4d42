# Qwen3-0.6B with IPO on preference pairs. Set dataset.path.
defaults:
  - override /model: qwen3_0_6b
  - override /dataset: preference
  - override /objective: ipo
