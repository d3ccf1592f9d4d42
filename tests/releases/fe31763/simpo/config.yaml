version: 1
output_dir: out
model:
  name_or_path: base
  revision: null
  tokenizer: null
  trust_remote_code: false
  random_init: false
  config: {}
  head: null
  add_tokens: null
  quantize: null
  freeze: []
lora:
  rank: 2
  alpha: null
  dropout: 0.0
  targets: null
  train_tokens: null
  merge: true
  experts: false
  start_from: null
dataset:
  kind: preference
  path: pairs.jsonl
  config_name: null
  revision: null
  delimiter: null
  columns:
    messages: null
    tools: null
    system: null
    prompt: null
    completion: null
    instruction: null
    input: null
    output: null
    chosen: null
    rejected: null
    text: null
    input_ids: null
    labels: null
  token_type: null
  streaming: false
  shuffle_buffer: 10000
  skip_missing_shards: false
  filter: null
  shuffle_seed: null
  split: train[2:]
  max_records: null
  skip_bad_records: false
  eval_split: train[:2]
  eval_path: null
  blend: {}
  eval_sets: {}
  as_chat: false
  alpaca:
    with_input: '### Instruction:

      {instruction}


      ### Input:

      {input}


      ### Response:

      '
    without_input: '### Instruction:

      {instruction}


      ### Response:

      '
  chat_template: null
  template_kwargs: {}
  rendering: per_answer
  train_on:
    prompts: false
    reasoning: true
    tool_calls: true
    history: true
  markers:
    assistant: null
    reasoning:
    - <think>
    - </think>
    tool_call:
    - <tool_call>
    - </tool_call>
    tool_response:
    - <tool_response>
    - </tool_response>
  parse_special_tokens: false
  max_length: 256
  overlong: drop
  plain_text: false
  concatenate: false
  cache_dir: null
  workers: null
  transform: null
  _target_: null
  options: {}
  template_date: null
collator:
  layout: thd
  max_tokens: 2048
  share_prefixes: true
  padding_side: right
  pad_to_length: null
  pad_to_multiple: 1
  _target_: null
  options: {}
  fallback: true
parallel:
  dp: 1
  cp: 1
  shard: false
  shard_within_machine: false
  machines: null
  machine_rank: null
  address: null
  timeout: 1800
  ep: 1
objective:
  name: sft
  balance_weight: 0.0
  beta: 2.0
  label_smoothing: 0.0
  sft_weight: 0.0
  span_length: 64
  span_share: 0.25
  _target_: examples/simpo.py:SimPO
  options:
    gamma: 0.5
optimizer:
  lr: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-05
  weight_decay: 0.0
  max_grad_norm: 1.0
  schedule: cosine
  warmup_ratio: 0.05
  warmup_steps: null
  min_lr_ratio: 0.0
  _target_: null
  options: {}
  name: adamw
train:
  batch_size: 4
  batch_tokens: null
  row_tokens: null
  bucket_records: null
  batch_multiple: 1
  epochs: 1
  max_steps: 6
  seed: 0
  shuffle: true
  precision: fp32
  activation_checkpointing: false
  compile: false
  eval_every: 3
  show_answers: 0
  dry_run: false
  device_memory: null
  offload_activations: false
  tile_mlp: false
checkpoint:
  every: 3
  keep: 2
  keep_best: false
  background: true
logger:
  name: local
  project: spanloom
  entity: null
  group: null
  run_name: null
  mode: null
  uri: null
preview:
  samples: 3
  dump: null
  html: null
  record: null
prepare:
  indexed: null
export:
  dtype: fp32
  run: null
  step: null
evaluation:
  metrics: []
  pattern: null
  records: null
  max_new_tokens: null
  batch_size: 16
  monitor: loss
  mode: null
  patience: null
