"""The launcher prepares a job, and then starts and watches its ranks."""
