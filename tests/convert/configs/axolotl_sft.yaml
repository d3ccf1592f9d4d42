base_model: base
model_type: AutoModelForCausalLM
plugins:
  - axolotl.integrations.liger.LigerPlugin
liger_rope: true
chat_template: tokenizer_default
datasets:
  - path: data/sharegpt.jsonl
    ds_type: json
    type: chat_template
    field_messages: conversations
    message_property_mappings: {role: from, content: value}
    roles_to_train: [assistant]
  - path: data/alpaca.jsonl
    type:
      system_prompt: "Kitchen. "
      field_instruction: instruction
      field_output: output
      format: "[Q] {instruction} [A]"
test_datasets:
  - path: chats/test.jsonl
    type: chat_template
    split: train
dataset_prepared_path:
output_dir: runs/axolotl-sft
sequence_len: 256
sample_packing: true
pad_to_sequence_len: true
wandb_project:
micro_batch_size: 2
gradient_accumulation_steps: 3
num_epochs: 1
optimizer: adamw_torch_fused
learning_rate: 2e-5
bf16: auto
flash_attention: true
evals_per_epoch: 2
saves_per_epoch: 1
fsdp:
special_tokens:
  pad_token: <s>
