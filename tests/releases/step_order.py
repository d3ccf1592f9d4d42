"""The order of a run's steps, in a form that depends on no internal numbering."""

import itertools
import zlib

import numpy as np

from app.batching.sampler import all_steps
from app.launch.data import load_data
from app.objectives import build_objective
from tests.helpers import resolved


def write_long_corpus(path):
    """1,100,000 records of two tokens, which is past the size at which an epoch is arranged in windows."""
    (np.arange(2_200_000) * 7919 % 491).astype("<u2").tofile(path)


def step_order(overrides, count):
    """For each of the first steps: its epoch, its number of samples and a checksum of their tokens."""
    config = resolved("model.name_or_path=base", *overrides.split())
    _, data = load_data(config.model.base, config.data, build_objective(config.objective), config.model.seed)
    found = []
    for step in itertools.islice(all_steps(data.train, config.batches), count):
        tokens = b"".join(step.corpus.sample(index).input_ids.astype("<i4").tobytes() for index in step.samples)
        found.append(f"{step.after.epoch} {len(step.samples)} {zlib.crc32(tokens):08x}")
    return found
