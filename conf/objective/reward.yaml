# @package _global_
# A reward model with the Bradley-Terry loss, on dataset=preference.
objective:
  name: reward
optimizer:
  lr: 2e-5
