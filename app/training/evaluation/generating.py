"""Greedy generation in batches, spread over the ranks."""

from collections.abc import Sequence

import torch
from transformers import GenerationConfig

from app.arithmetic import round_up
from app.model.traits import Architecture, ModelTraits
from app.progress import ProgressBar
from app.training.engine import Engine

Ids = Sequence[int]

# A batch may have this many times a micro-batch's tokens, since nothing is kept for a backward pass.
_BUDGETS_IN_A_BATCH = 4


def generate(engine: Engine, prompts: Sequence[Ids], limit: int, stop_ids: Ids, batch_size: int) -> list[list[int]]:
    """Each prompt's continuation, through its stop token or for `limit` tokens. Every rank calls this, and gets all."""
    own: dict[int, list[int]] = {}
    mesh, batches = engine.mesh, _batches(engine, prompts, limit, batch_size)
    if mesh.topology.sharded:  # the ranks gather weights together, so each must have as many batches
        batches += [[]] * (round_up(len(batches), mesh.size) - len(batches))
    turns = batches[mesh.rank :: mesh.size]
    bar = ProgressBar("Generating", len(turns), passing=True, shown=mesh.is_main)
    with engine.evaluating(), engine.parallel.computing(), bar:
        for batch in bar.over(turns):
            given = [prompts[at] for at in batch] or [prompts[0][:2]]
            own |= dict(zip(batch, _continuations(engine, given, limit if batch else 1, stop_ids), strict=False))
    found = {at: ids for rank in mesh.all_gather_object(own) for at, ids in rank.items()}
    return [found[at] for at in range(len(prompts))]


def _batches(engine: Engine, prompts: Sequence[Ids], limit: int, size: int) -> list[list[int]]:
    """Of like lengths, the longest first. Where padding could change a result, only prompts of one length meet."""
    model, memory = engine.model, engine.execution.memory
    tokens = memory.max_tokens * (1 if memory.activation_checkpointing else _BUDGETS_IN_A_BATCH)
    can_pad = engine.loss_model.options.planned_attention and ModelTraits(model).ignores_left_padding
    batches: list[list[int]] = []
    for at in sorted(range(len(prompts)), key=lambda at: -len(prompts[at])):
        width = len(prompts[batches[-1][0]]) if batches else 0
        has_room = bool(batches) and len(batches[-1]) < min(size, tokens // (width + limit))
        alike = width == len(prompts[at]) or (can_pad and width + limit <= Architecture(model.config).safe_width)
        if has_room and alike:
            batches[-1].append(at)
        else:
            batches.append([at])
    return batches


def _continuations(engine: Engine, prompts: Sequence[Ids], limit: int, stop_ids: Ids) -> list[list[int]]:
    width, pad_id, architecture = max(map(len, prompts)), engine.batcher.pad_id, Architecture(engine.model.config)
    settings = GenerationConfig(
        # A table of positions ends with the context. RoPE does not.
        max_new_tokens=limit if architecture.has_rope else max(min(limit, architecture.context - width), 1),
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        eos_token_id=list(stop_ids) or None,
        pad_token_id=pad_id,
    )
    rows = [[[pad_id] * (width - len(ids)) + list(ids), [0] * (width - len(ids)) + [1] * len(ids)] for ids in prompts]
    padded, mask = torch.tensor(rows, device=engine.mesh.device).unbind(1)
    output = engine.loss_model.generate(padded, mask, settings, synced=engine.mesh.topology.sharded).tolist()
    return [ids[: next((at + 1 for at, token in enumerate(ids) if token in stop_ids), None)] for ids in output]
