# An MoE of Mamba2 and attention layers. Its weights take 63 GB in bf16.
name_or_path: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
