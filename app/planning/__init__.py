"""This package estimates a job's memory and time, chooses its layout, and prints the dry run."""
