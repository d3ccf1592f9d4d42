model_name_or_path: base
dataset_name: data/pairs.jsonl
output_dir: runs/trl-pairs
beta: 0.05
loss_type: [sigmoid, sft]
loss_weights: [1.0, 0.2]
max_length: 200
num_train_epochs: 1
use_peft: true
lora_dropout: 0.1
remove_unused_columns: false
seed: 7
