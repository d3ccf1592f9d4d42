"""`gradient_rank`, where the last rank runs out of memory once. A case's name begins with the place."""

import functools
from contextlib import contextmanager

import torch

from app.config.execution import MemorySettings
from app.model.traits import ModelTraits
from tests.training.gradient_rank import first_step

CHEAPER = MemorySettings(max_tokens=150, activation_checkpointing=True)


@contextmanager
def failing(case, engine):
    place, failures = case.partition(":")[0], []
    engine.choose(cheaper=(CHEAPER,))
    last_pass = []
    start_pass = engine.parallel.start_pass
    engine.parallel.start_pass = lambda last: (last_pass.append(last), start_pass(last))

    def fail(*_):
        if not failures:
            failures.append(place)
            raise torch.OutOfMemoryError("injected")

    def after_attention(_, __, output):
        training = torch.is_grad_enabled()
        if place == ("forward" if training else "evaluation"):
            fail()
        if training and (place == "backward" or (place == "last-backward" and last_pass[-1])):
            (output[0] if isinstance(output, tuple) else output).register_hook(fail)

    # In the first layer: forwards, the second's collectives are still to come, and backwards they are over.
    chosen = engine.mesh.rank == engine.mesh.size - 1
    if chosen:
        layer = ModelTraits(engine.model).backbone.layers[0]
        (layer.linear_attn if "hybrid" in case else layer.self_attn).register_forward_hook(after_attention)
    yield
    assert engine.execution.memory == CHEAPER and len(failures) == chosen


with_failure = functools.partial(first_step, prepare=failing)
