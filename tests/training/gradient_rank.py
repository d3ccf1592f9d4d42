"""What a rank does to find the loss and the raw gradients of a case's first step."""

import functools
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from unittest import mock

import torch
import torch.distributed as dist

from app.messages import UserError
from app.model import layers
from app.model.experts import function
from app.model.vocabulary import NewTokens
from app.model.weights.reading import fill, gathered
from app.parallel.mesh import Mesh
from app.planning.fitting import check_model, fitted
from app.training.build import build_engine
from app.training.checks import check_start
from app.training.evaluation.loss import LossEvaluator
from app.training.job import Setup
from tests.helpers import whole_step
from tests.training.references import TRAINED_TOKENS, adapter_values, made_up_references
from tests.training.routing import pin_routing


@contextmanager
def as_if_large():
    """Make a tiny model take several tiles, and dequantize its experts in several parts."""
    with mock.patch.object(layers, "TILE_TOKENS", 50), mock.patch.object(function, "DEQUANTIZED_AT_ONCE", 10_000):
        yield


@functools.cache
def joined(topology, device):
    if device == "cuda" and topology.cp > 1:  # the ranks share one card, which NCCL does not allow
        dist.init_process_group("gloo")
        return Mesh.over_world(torch.device("cuda", 0), topology)
    return Mesh.join(topology)


@as_if_large()
def outcome(run_case, name, config, data, device):
    """Return the case's results, or the words of its refusal."""
    try:
        return run_case(name, config, data, joined(config.topology, device))
    except UserError as refusal:
        return str(refusal)


def first_step(name, config, data, mesh, prepare=None, allows_problems=False):
    """`prepare(name, engine)` gives a context that the passes run in."""
    setup = Setup.of(config)
    execution = fitted(setup.execution, setup.model, data.longest)
    setup = replace(setup, execution=execution, tokens=NewTokens(template=TRAINED_TOKENS))
    check_model(setup, data.longest)
    engine = build_engine(setup, mesh, data.pad_id)
    parameters = dict(engine.model.named_parameters())
    fill(parameters, adapter_values(engine.model))
    check_start(engine, data)
    assert allows_problems or not engine.execution.problems, (name, engine.execution.problems)
    if config.model.bf16:
        pin_routing(engine.model)
    if data.train.group_size > 1:
        engine.objective.references = {data.train.digest: made_up_references(data.train).numpy()}
    with prepare(name, engine) if prepare else nullcontext():
        eval_loss = LossEvaluator(engine, {"": data.train})().metrics["eval_loss"]
        metrics = whole_step(engine, data.train, config.batches)
    gradients = {name: gathered(p.grad).cpu() for name, p in parameters.items() if p.grad is not None}
    return metrics["loss"], eval_loss, metrics["computed_tokens"], gradients
