# SimPO on preference pairs, from an objective outside Spanloom. Set dataset.path.
defaults:
  - override /dataset: preference

objective:
  _target_: examples/simpo.py:SimPO
  beta: 2.0
  gamma: 0.5

optimizer:
  lr: 1.0e-6
