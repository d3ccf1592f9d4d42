# Qwen3.5-4B with LoRA and a trained projector, on conversations with images. Set dataset.path.
defaults:
  - override /model: qwen3_5_4b
  - override /dataset: chat

model:
  train_vision: projector

dataset:
  image_options:
    size: {shortest_edge: 65536, longest_edge: 1048576}  # in pixels, which makes 64 to 1,024 tokens

lora:
  rank: 16

optimizer:
  lr: 2.0e-4
