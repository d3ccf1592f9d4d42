# @package _global_
# Kahneman-Tversky Optimization against the original weights, on dataset=feedback.
objective:
  name: kto
optimizer:
  lr: 5e-6
