# An MoE in MXFP4, which is dequantized to 42 GB in bf16.
name_or_path: openai/gpt-oss-20b
