model_name_or_path: base
quantization_bit: 4
quantization_method: bnb
stage: sft
do_train: true
finetuning_type: lora
lora_target: q_proj,up_proj
dataset: talks
template: qwen
default_system: You take orders.
mask_history: true
output_dir: runs/factory-qlora
max_steps: 2
report_to: none
