# Qwen3-0.6B with Muon, on a schedule that a resume can lengthen.
defaults:
  - override /model: qwen3_0_6b
  - override /dataset: sample
  - override /collator: thd
  - override /optimizer: muon

optimizer:
  lr: 2.0e-4
  schedule: wsd
