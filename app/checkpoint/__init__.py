"""This package writes a run's checkpoints and exports to `output_dir`, and resumes a run from there."""
