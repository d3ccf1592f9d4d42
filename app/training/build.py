"""This module holds the only pipeline from a `Setup` to a model that is ready to train on its ranks."""

from dataclasses import replace

import torch

from app.model.build import PendingModel, base_model, shaped, with_new_head
from app.model.forward import ModelWithLoss
from app.model.kernels.stage import swap_in_kernels
from app.model.proofs.prover import Prover
from app.model.weights.reading import ExpertShare
from app.parallel.collectives import CollectiveLog, ContextGroup
from app.parallel.mesh import Mesh
from app.parallel.parallelize import parallelize
from app.training.engine import Engine, FrozenEngine
from app.training.job import Setup


def build_engine(setup: Setup, mesh: Mesh, pad_id: int) -> Engine:
    """The stages are: base model, new head and tokens, adapter, freezing, NF4, kernels, layers, sharding, loading."""
    spec, share = setup.config.model, ExpertShare(mesh.ep_rank, mesh.topology.ep)
    torch.manual_seed(spec.seed)  # every rank draws the same initial weights
    pending = base_model(setup.model, spec, setup.tokens, mesh.topology.sharded, share)
    pending = with_new_head(pending, setup.model, spec.seed)
    engine = engine_for(shaped(pending, spec, setup.tokens, mesh.device), setup, mesh, pad_id)
    engine.frozen = {name: FrozenEngine(build_engine(own, mesh, pad_id)) for name, own in setup.frozen_setups().items()}
    return engine


def engine_for(pending: PendingModel, setup: Setup, mesh: Mesh, pad_id: int) -> Engine:
    """Apply the kernel, layer, parallelism and loading stages to a model that already has its final shape."""
    model, topology, execution = pending.model, mesh.topology, setup.execution
    cp = ContextGroup(topology.cp, mesh.cp_group, CollectiveLog())

    candidates = setup.route_candidates(model, mesh.device)
    prover = Prover(model, candidates.fast_parts, topology.ep)
    swap_in_kernels(model, candidates.fast_parts)
    loss_model = ModelWithLoss(model, setup.forward_options, setup.config.model.bf16, cp.all_to_all).train()
    loss_model.layers.configure(execution.memory, execution.compile)
    parallel = parallelize(loss_model, mesh, pending.weights, cp.log)

    setup = replace(setup, execution=replace(execution, routes=candidates.fastest))
    batcher = replace(setup.batcher(model, pad_id), dp=topology.dp, cp=topology.cp)
    return Engine(setup, loss_model, parallel, mesh, cp, batcher, candidates, prover)
