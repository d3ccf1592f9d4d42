# Qwen3-0.6B on a corpus that is tokenized as it is read, in padded batches of like lengths. Set dataset.path.
defaults:
  - override /model: qwen3_0_6b
  - override /dataset: text
  - override /collator: bshd
  - override /objective: sft

dataset:
  streaming: true

collator:
  max_tokens: 8192

train:
  batch_tokens: 16384
  bucket_records: 2048
  batch_multiple: 4
  max_steps: 1000

optimizer:
  lr: 2.0e-5
