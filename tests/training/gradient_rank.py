"""A rank that saves the loss and raw gradients of each case's first step."""

from contextlib import nullcontext
from dataclasses import replace

import torch
import torch.distributed as dist

from app.launch.fitting import fitted
from app.launch.job import check_model
from app.messages import UserError
from app.model import layers
from app.model.experts import function
from app.model.loading import load_config
from app.model.vocabulary import NewTokens
from app.model.weights import fill, gathered
from app.parallel.mesh import Mesh
from app.training.build import build_engine
from app.training.checks import check_start
from app.training.evaluation.loss import LossEvaluator
from app.training.rank import run_rank
from tests.helpers import whole_step
from tests.training.cases import TRAINED_TOKENS, adapter_values, made_up_references
from tests.training.routing import pin_routing


def work(job, run_case=None):
    cases, topology, device, path = job
    if device == "cuda" and topology.cp > 1:  # the ranks share one card, which NCCL does not allow
        dist.init_process_group("gloo")
        mesh = Mesh.over_world(torch.device("cuda", 0), topology)
    else:
        mesh = Mesh.join(topology)
    results, layers.TILE_TOKENS, function.DEQUANTIZED_AT_ONCE = {}, 50, 10_000  # as if the model were large
    for name, (config, data) in cases.items():
        try:
            results[name] = (run_case or first_step)(name, config, data, mesh)
        except UserError as refusal:
            results[name] = str(refusal)
    torch.save(results, f"{path}.{mesh.rank}")


def first_step(name, config, data, mesh, prepare=None, allows_problems=False):
    """`prepare(name, engine)` gives a context that the passes run in."""
    chosen = fitted(config.given)
    config = replace(config, collator=chosen.collator, model=replace(config.model, base=chosen.model))
    check_model(config, load_config(config.model.base), data.longest)
    engine = build_engine(config, mesh, data.pad_id, NewTokens(template=TRAINED_TOKENS))
    parameters = dict(engine.model.named_parameters())
    fill(parameters, adapter_values(engine.model))
    check_start(engine, data.train, data.longest)
    assert allows_problems or not engine.execution.problems, (name, engine.execution.problems)
    if config.model.bf16:
        pin_routing(engine.model)
    if data.train.paired:
        engine.objective.references = {data.train.digest: made_up_references(data.train).numpy()}
    with prepare(name, engine) if prepare else nullcontext():
        eval_loss = LossEvaluator(engine, {"": data.train})().metrics["eval_loss"]
        metrics = whole_step(engine, data.train, config.batches)
    gradients = {name: gathered(p.grad).cpu() for name, p in parameters.items() if p.grad is not None}
    return metrics["loss"], eval_loss, metrics["computed_tokens"], gradients


if __name__ == "__main__":
    run_rank(work)
