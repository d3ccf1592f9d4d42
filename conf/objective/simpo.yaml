# @package _global_
# Simple Preference Optimization, on dataset=preference. It needs no reference.
objective:
  name: simpo
optimizer:
  lr: 1e-6
