base_model: base
rl: dpo
rl_beta: 0.2
datasets:
  - path: data/ranked.jsonl
    type: chat_template.default
    field_messages: conversations
    field_chosen: good
    field_rejected: bad
    message_property_mappings: {role: from, content: value}
    roles:
      user: [human]
      assistant: [gpt]
output_dir: runs/axolotl-dpo
sequence_len: 256
sample_packing: false
adapter: lora
lora_r: 2
lora_alpha: 4
lora_target_modules: [q_proj, k_proj]
micro_batch_size: 4
gradient_accumulation_steps: 2
learning_rate: 5.0e-6
warmup_ratio: 0.1
