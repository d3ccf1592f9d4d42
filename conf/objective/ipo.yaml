# @package _global_
# Identity Preference Optimization against the original weights, on dataset=preference.
objective:
  name: ipo
optimizer:
  lr: 1e-6
