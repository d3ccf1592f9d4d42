"""A step on meta tensors, along the CUDA path."""

import gc
import itertools

import torch

from app.batching.sampler import epoch_steps
from app.model.build import PendingModel, shaped
from app.parallel.mesh import Mesh
from app.training.build import engine_for
from app.training.engine import RankStep
from app.training.job import Job
from app.training.optimizer import Updater
from benchmarks.trace.recorder import Recorder


def record_step(job: Job, recorder: Recorder) -> RankStep:
    """Take a step twice, and leave the second in the recorder. The first also makes the optimizer's state."""
    config, corpus, meta = job.config, job.data.inspected, torch.device("meta")
    model = shaped(PendingModel(job.model.new_model()), config.model, job.tokens, meta).model
    recorder.hold(list(model.parameters()))
    with recorder.recording():
        engine = engine_for(PendingModel(model), job, Mesh(meta), 0)
        del engine.prover  # its copy of the model has no memory, but would be counted here
        gc.collect()
        updater = Updater(model, config.optimizer, engine.routes.optimizer, engine.parallel)
        [work] = itertools.islice(engine.prefetched(epoch_steps(corpus, config.batches, 1)), 1)
        for _ in range(2):
            recorder.restart()
            engine.backward(work)
            updater.step(lr=1e-5, grad_norm=2.0)  # which is clipped
    return work
