"""The launcher's side of a run: it prepares the job, then starts and watches the ranks."""
