# Inside a wrapper with vision and audio towers.
name_or_path: google/gemma-4-E2B-it
