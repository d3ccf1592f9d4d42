"""Greedy generation in batches, spread over the ranks."""

import os
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import GenerationConfig

from app.arithmetic import round_up
from app.model.traits import Architecture, ModelTraits
from app.progress import ProgressBar
from app.training.engine import Engine

Ids = Sequence[int]

# A batch may have this many times a micro-batch's tokens, since nothing is kept for a backward pass.
_BUDGETS_IN_A_BATCH = 4
_SHORTEST_SHARED = 32  # a prefix takes a forward pass of its own, which fewer tokens do not repay


def generate(engine: Engine, prompts: Sequence[Ids], limit: int, stop_ids: Ids, batch_size: int) -> list[list[int]]:
    """Each prompt's continuation, through its stop token or for `limit` tokens. Every rank calls this, and gets all."""
    own: dict[int, list[int]] = {}
    mesh, batches = engine.mesh, _batches(engine, prompts, limit, batch_size)
    if mesh.topology.sharded:  # the ranks gather weights together, so each must have as many batches
        batches += [[]] * (round_up(len(batches), mesh.size) - len(batches))
    turns, shared = batches[mesh.rank :: mesh.size], _shared_length(engine, prompts, limit)
    bar = ProgressBar("Generating", len(turns), passing=True, shown=mesh.is_main)
    with engine.evaluating(), engine.parallel.computing(), bar:
        for batch in bar.over(turns):
            given = [prompts[at] for at in batch] or [prompts[0][: shared + 2]]
            replies = _continuations(engine, given, shared, limit if batch else 1, stop_ids)
            own |= dict(zip(batch, replies, strict=False))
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


def _shared_length(engine: Engine, prompts: Sequence[Ids], limit: int) -> int:
    """Of the prefix that all prompts have, such as their tools' schemas. 0 if it cannot be shared."""
    model, lengths = engine.model, [len(prompt) for prompt in prompts]
    can_share = engine.loss_model.options.planned_attention and ModelTraits(model).ignores_inner_padding
    if not (can_share and len(prompts) > 1 and max(lengths) + limit <= Architecture(model.config).safe_width):
        return 0
    shared = min(len(os.path.commonprefix([list(prompt) for prompt in prompts])), min(lengths) - 1)
    return shared if shared >= _SHORTEST_SHARED else 0


def _continuations(engine: Engine, prompts: Sequence[Ids], shared: int, limit: int, stop_ids: Ids) -> list[list[int]]:
    width, pad_id, architecture = max(map(len, prompts)), engine.batcher.pad_id, Architecture(engine.model.config)
    settings = GenerationConfig(
        # A table of positions ends with the context. RoPE does not.
        max_new_tokens=limit if architecture.has_rope else max(min(limit, architecture.context - width), 1),
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        eos_token_id=list(stop_ids) or None,
        pad_token_id=pad_id,
        **({"use_cache": True} if shared else {}),
    )

    def padded(rows: Sequence[Ids], filler: int) -> Tensor:
        filled = [[*row[:shared], *[filler] * (width - len(row)), *row[shared:]] for row in rows]
        return torch.tensor(filled, device=engine.mesh.device)

    input_ids, mask = padded(prompts, pad_id), padded([[1] * len(prompt) for prompt in prompts], 0)
    output = engine.loss_model.generate(input_ids, mask, settings, engine.mesh.topology.sharded, shared).tolist()
    return [ids[: next((at + 1 for at, token in enumerate(ids) if token in stop_ids), None)] for ids in output]
