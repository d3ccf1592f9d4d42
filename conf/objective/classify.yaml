# @package _global_
# A classifier with cross-entropy, on dataset=labelled.
objective:
  name: classify
optimizer:
  lr: 5e-5
