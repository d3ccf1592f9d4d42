"""The checks of a model on its ranks. Every rank makes the same calls."""

import functools
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from app.config import Layout
from app.data.corpus import Corpus
from app.data.sample import Sample
from app.messages import UserError, say, warn
from app.model.check import (
    UNKNOWN_LOGITS,
    NeedsOwnAttention,
    Outcome,
    StockComparison,
    example_documents,
    probe_batch,
    probe_documents,
    require_planned_attention,
)
from app.parallel.mesh import Mesh
from app.training.engine import Engine
from app.training.proving import Proving

# A layer is proved on about this many tokens. The compiler tunes a GPU's kernels for the first length that it sees.
_EXAMPLE_TOKENS, _COMPILED_EXAMPLE_TOKENS = 160, 4000
_SECONDS_FOR_OTHERS = 120


def check_start(engine: Engine, corpus: Corpus, longest: int) -> None:
    """Refuse a model whose losses would not be those of its own forward pass, and prove the routes that it will take.

    Where the user has left the collator or the head open, it takes the model's own attention or head instead.
    """
    started, device = time.perf_counter(), engine.mesh.device
    samples = [corpus.sample(index) for index in range(min(len(corpus.lengths), 4))]
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        try:
            _check(engine, samples, longest)
        except NeedsOwnAttention as refusal:
            if not engine.loss_model.options.may_switch_attention:
                raise
            _say(engine, f"{refusal.problem} Using collator=bshd.")
            collator = replace(engine.batcher.config, layout=Layout.bshd, share_prefixes=False)
            engine.batcher = replace(engine.batcher, config=collator)
            engine.candidates = replace(engine.candidates, planned_attention=False)
            engine.loss_model.keep_own_attention()
            _check(engine, samples, longest)
    engine.prover.forget_examples()
    routes = " ".join(f"{part}={route}" for part, route in engine.execution.routes.items())
    _say(engine, f"The start-up check took {time.perf_counter() - started:.1f} s. Routes: {routes}")
    if engine.mesh.is_main:
        for text in sorted({*engine.loss_model.observed.slow, *engine.candidates.slow_notes()}):
            warn(text)


def _check(engine: Engine, samples: Sequence[Sample], longest: int) -> None:
    loss_model, proving = engine.loss_model, Proving(engine, longest)
    documents = probe_documents(samples)
    batch = probe_batch(engine.batcher, documents, engine.mesh.cp_rank)
    compare = functools.partial(StockComparison, loss_model, batch, documents, functools.partial(_gather, engine.mesh))

    # First the layout, on the plain routes, so that no kernel's fault is taken for the model's.
    engine.execution = replace(engine.execution, routes={})
    had_chunked_head = loss_model.options.chunked_head
    with _computing(engine):
        comparison = compare(in_fp32=True)
        comparison.require_agreement()
        if loss_model.options.planned_attention:
            require_planned_attention(loss_model, longest)
        examples = example_documents(samples[0], _example_tokens(engine), longest)
        engine.prover.observe(
            loss_model, probe_batch(replace(engine.batcher, cp=1), examples, 0).to(engine.mesh.device)
        )
    if had_chunked_head and not loss_model.options.chunked_head:
        _say(engine, f"{UNKNOWN_LOGITS} Using model.head=stock.")

    proving.settle_parts()
    proving.settle_layers()

    # Last the whole model, with its real weights, as it will run.
    with _computing(engine):
        comparison = compare(in_fp32=False) if loss_model.bf16 else comparison
        problem = comparison.mismatch()
    if problem is not None:
        if proving.fast_parts():
            proving.give_up_fast_routes(f"in the whole model, {problem}")
        with _computing(engine):
            comparison.require_agreement()


@contextmanager
def _computing(engine: Engine) -> Iterator[None]:
    with engine.evaluating(), engine.parallel.computing():
        yield


def _example_tokens(engine: Engine) -> int:
    if engine.execution.compile and engine.mesh.device.type == "cuda":
        return max(min(_COMPILED_EXAMPLE_TOKENS, engine.batcher.config.budget // engine.batcher.cp), _EXAMPLE_TOKENS)
    return _EXAMPLE_TOKENS


def _gather(mesh: Mesh, outcome: Outcome) -> list[Outcome]:
    """A rank whose pass failed alone may have left the others waiting in one of that pass's collectives."""
    if not mesh.meets_others(_SECONDS_FOR_OTHERS if outcome.error else None):
        raise UserError(f"The start-up check failed on rank {mesh.rank} alone, with {outcome.error}")
    return mesh.all_gather_object(outcome)


def _say(engine: Engine, text: str) -> None:
    if engine.mesh.is_main:
        say(text)


def check_gradients(engine: Engine) -> None:
    """After a backward pass: name the parameters that are meant to train, and that nothing has reached."""
    unreached = [name for name, p in engine.model.named_parameters() if p.requires_grad and p.grad is None]
    if unreached and engine.mesh.is_main:
        warn(
            f"{len(unreached)} trained parameter(s) got no gradient in this step, such as {unreached[0]}. "
            "If the model never uses them on text, they will stay as they are."
        )
