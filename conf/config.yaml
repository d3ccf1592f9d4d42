# Defaults for single keys are in app/config/schema.py; docs/configuration.md lists them.
defaults:
  - schema
  - model: smollm2_135m
  - dataset: sample
  - collator: auto
  - parallel: replicated
  - objective: sft
  - optimizer: adamw
  - logger: local
  - override hydra/job_logging: stdout
  - _self_

hydra:
  job_logging:
    root:
      level: WARNING  # at INFO, libraries log every request to the hub
