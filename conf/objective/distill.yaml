# @package _global_
# The divergence from a frozen teacher, averaged over the supervised tokens of a step. Set objective.teacher.
objective:
  name: distill
optimizer:
  lr: 5e-5
