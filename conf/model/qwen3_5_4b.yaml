# A hybrid of Gated DeltaNet and attention, inside an image-text wrapper.
name_or_path: Qwen/Qwen3.5-4B
