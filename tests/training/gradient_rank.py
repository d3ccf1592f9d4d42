"""A rank that saves the loss and raw gradients of each case's first step."""

from contextlib import nullcontext
from dataclasses import replace

import torch
import torch.distributed as dist

from app.batching.sampler import BatchSettings
from app.messages import UserError
from app.model.loading import load_config
from app.model.support import check_support
from app.model.vocabulary import NewTokens
from app.model.weights import fill, gathered
from app.parallel.mesh import Mesh
from app.training.engine import Engine
from app.training.rank import run_rank
from tests.helpers import whole_step
from tests.training.cases import TRAINED_TOKENS, adapter_values, made_up_references


def work(job, prepare=None):
    """`prepare(name, engine)` gives a context that the passes run in."""
    cases, cp, device, path = job
    if device == "cuda" and cp > 1:  # the ranks share one card, which NCCL does not allow
        dist.init_process_group("gloo")
        mesh = Mesh(torch.device("cuda", 0), dist.get_rank(), 1, cp, dist.new_group())
    else:
        mesh = Mesh.join(cp)
    results = {}
    for name, (config, data) in cases.items():
        try:
            results[name] = first_step(name, config, data, mesh, prepare)
        except UserError as refusal:
            results[name] = str(refusal)
    torch.save(results, f"{path}.{mesh.rank}")


def first_step(name, config, data, mesh, prepare):
    if config.parallel.shard_within_machine:
        mesh = replace(mesh, machines=2)
    check_support(load_config(config.model), config, data.longest, data.largest_id)
    engine = Engine.load(config, mesh, data.pad_id, NewTokens(template=TRAINED_TOKENS))
    parameters = dict(engine.loss_model.model.named_parameters())
    fill(parameters, adapter_values(engine.loss_model.model))
    engine.check(data.train, data.longest)
    if data.train.paired:
        engine.objective.references[data.train.digest] = made_up_references(data.train).numpy()
    with prepare(name, engine) if prepare else nullcontext():
        eval_loss = engine.evaluate({"": data.train})["eval_loss"]
        values = whole_step(engine, data.train, BatchSettings.of(config))
    gradients = {name: gathered(p.grad).cpu() for name, p in parameters.items() if p.grad is not None}
    return values["loss"], eval_loss, values["computed_tokens"], gradients


if __name__ == "__main__":
    run_rank(work)
