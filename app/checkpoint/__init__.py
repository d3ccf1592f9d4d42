"""What a run writes to `output_dir`, and how a later run resumes from it."""
