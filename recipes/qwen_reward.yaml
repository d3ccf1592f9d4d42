# A reward model from Qwen3-0.6B, on preference pairs. Set dataset.path.
defaults:
  - override /model: qwen3_0_6b
  - override /dataset: preference
  - override /objective: reward

objective:
  center_weight: 0.01
