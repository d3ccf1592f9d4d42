# A progress bar, metrics.jsonl, and TensorBoard events in output_dir/tensorboard. Needs spanloom[tensorboard].
name: tensorboard
