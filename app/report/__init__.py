"""This package makes the preview, a job's report, a sweep's table and the model card."""
