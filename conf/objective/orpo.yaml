# @package _global_
# Cross-entropy on the chosen answer with an odds ratio, on dataset=preference. It needs no reference.
objective:
  name: orpo
optimizer:
  lr: 8e-6
