"""The one pipeline from a resolved config to a model that is ready to train on its ranks."""

from dataclasses import replace

import torch
from transformers import PreTrainedModel

from app.batching.batcher import Batcher
from app.config import CollatorConfig, Head, Layout, Side
from app.config.resolved import ResolvedConfig
from app.model.build import PendingModel, base_model, shaped
from app.model.costs import estimate_costs
from app.model.forward import ForwardOptions, ModelWithLoss
from app.model.kernels.candidates import Candidates
from app.model.kernels.stage import swap_in_kernels
from app.model.proofs.prover import Prover
from app.model.vocabulary import NewTokens
from app.model.weights import ExpertShare
from app.objectives import Objective, build_objective
from app.parallel.collectives import CollectiveLog, ContextGroup
from app.parallel.mesh import Mesh
from app.parallel.parallelize import parallelize
from app.training.engine import Engine


def build_engine(config: ResolvedConfig, mesh: Mesh, pad_id: int, tokens: NewTokens) -> Engine:
    """The stages are: base model, new tokens, adapter, freezing and NF4, kernels, layers, parallelism, loading."""
    spec = config.model
    torch.manual_seed(spec.seed)  # every rank draws the same initial weights
    pending = base_model(spec, tokens, mesh.topology.sharded, ExpertShare(mesh.ep_rank, mesh.topology.ep))
    return engine_for(shaped(pending, spec, tokens, mesh.device), config, mesh, pad_id)


def engine_for(pending: PendingModel, config: ResolvedConfig, mesh: Mesh, pad_id: int) -> Engine:
    """The later stages, for a model that has its final shape."""
    model, topology, execution = pending.model, mesh.topology, config.execution
    objective = build_objective(config.objective)
    cp = ContextGroup(topology.cp, mesh.cp_group, CollectiveLog())

    candidates = route_candidates(model, config, mesh.device)
    execution = replace(execution, routes=candidates.fastest)
    prover = Prover(model, candidates.fast_parts, topology.ep)
    swap_in_kernels(model, candidates.fast_parts)
    loss_model = ModelWithLoss(model, forward_options(config, objective), config.model.bf16, cp.all_to_all).train()
    loss_model.layers.configure(execution.memory, execution.compile)
    parallel = parallelize(loss_model, mesh, pending.weights, cp.log)

    batcher = Batcher(config.collator, pad_id, topology.dp, topology.cp, estimate_costs(model.config))
    aux_loss_weight = config.objective.balance_weight
    return Engine(loss_model, parallel, mesh, cp, batcher, objective, aux_loss_weight, execution, candidates, prover)


def route_candidates(model: PreTrainedModel, config: ResolvedConfig, device: torch.device) -> Candidates:
    options = forward_options(config, build_objective(config.objective))
    return Candidates(model, config, device, options.planned_attention, options.chunked_head)


def may_fall_back(collator: CollatorConfig, cp: int, objective: Objective) -> bool:
    """Whether the collator is Spanloom's choice, and `bshd` on the model's own attention could take its place."""
    is_open = collator.fallback and collator.layout is Layout.thd and collator._target_ is None
    return is_open and cp == 1 and not objective.bidirectional


def forward_options(config: ResolvedConfig, objective: Objective) -> ForwardOptions:
    """The model's own attention can take only whole, causal samples, one in each row."""
    own_attention = config.collator.layout is Layout.bshd and config.topology.cp == 1 and not objective.bidirectional
    return ForwardOptions(
        may_switch_attention=may_fall_back(config.collator, config.topology.cp, objective),
        planned_attention=not own_attention,
        chunked_head=config.model.base.head is not Head.stock,
        may_switch_head=config.model.base.head is None,
        left_padded=config.collator.padding_side is Side.left,
        aux_loss=config.objective.balance_weight > 0,
    )
