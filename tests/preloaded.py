"""The fork server imports this, so that no process that it starts has to."""

import gc

import peft  # noqa: F401
import torch.distributed.checkpoint
import torch.distributed.fsdp  # noqa: F401

import tests.training.gradient_rank  # noqa: F401

gc.freeze()
