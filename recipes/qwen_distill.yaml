# Qwen3-0.6B learns from Qwen3-8B's distribution over each answer's tokens. Set dataset.path.
defaults:
  - override /model: qwen3_0_6b
  - override /dataset: chat
  - override /objective: distill

objective:
  teacher: Qwen/Qwen3-8B
