"""This module checks a model on its ranks at the start of a run. Every rank makes the same calls."""

import functools
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from app.config.execution import HEAD, LAYOUT, PLAIN
from app.data.dataset import Data
from app.data.images.processor import ImageProcessor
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
from app.model.kernels.switch import using
from app.model.support import about_frozen
from app.parallel.mesh import Mesh
from app.training.engine import Engine
from app.training.job import sample_images
from app.training.proving import Proving

# A layer is proved on about this many tokens. The compiler tunes a GPU's kernels for the first length that it sees.
_EXAMPLE_TOKENS, _COMPILED_EXAMPLE_TOKENS = 160, 4000
_SECONDS_FOR_OTHERS = 120


def check_start(engine: Engine, data: Data) -> None:
    """Refuse a model whose losses would not be those of its own forward pass, and prove the routes that it will take.

    If the user has not chosen the collator or the head, fall back to the model's own attention or head instead.
    """
    started, device = time.perf_counter(), engine.mesh.device
    corpus, longest = data.inspected, data.longest
    samples = [_without_images(corpus.sample(index)) for index in range(min(len(corpus.lengths), 4))]
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        try:
            _check(engine, samples, longest)
        except NeedsOwnAttention as refusal:
            if LAYOUT not in engine.execution.auto_keys:
                raise
            _say(engine, f"{refusal.problem} Using collator=bshd.")
            engine.configure(engine.execution.with_own_attention())
            engine.candidates = replace(engine.candidates, planned_attention=False)
            _check(engine, samples, longest)
        if engine.setup.processor is not None:
            _check_image(engine, engine.setup.processor, data)
    engine.prover.forget_examples()
    routes = " ".join(f"{part}={route}" for part, route in engine.execution.routes.items())
    _say(engine, f"The start-up check took {time.perf_counter() - started:.1f} s. Routes: {routes}")
    if engine.mesh.is_main:
        for text in sorted({*engine.loss_model.observed.slow, *engine.candidates.slow_notes()}):
            warn(text)
    for name, frozen in engine.frozen.items():
        _say(engine, f"Checking the objective's {name}, {frozen.engine.setup.model.given.name_or_path}.")
        frozen.engine.choose(layout=engine.execution.layout)
        with about_frozen(name):
            check_start(frozen.engine, data)


def _check(engine: Engine, samples: Sequence[Sample], longest: int) -> None:
    loss_model, proving = engine.loss_model, Proving(engine, longest)
    documents = probe_documents(samples)
    batch = probe_batch(engine.batcher, documents, engine.mesh.cp_rank)
    compare = functools.partial(StockComparison, loss_model, batch, documents, functools.partial(_gather, engine.mesh))

    # The layout is checked first, on the plain routes, so that a kernel's fault is not blamed on the model.
    engine.choose(routes={})
    with engine.computing():
        comparison = compare(in_fp32=True)
        _require_agreement(engine, comparison)
        if loss_model.options.planned_attention:
            require_planned_attention(loss_model, longest)
        examples = example_documents(samples[0], _example_tokens(engine), longest)
        example_batch = probe_batch(replace(engine.batcher, cp=1), examples, 0)
        engine.prover.observe(loss_model, example_batch.to(engine.mesh.device))

    proving.settle_parts()
    proving.settle_layers()

    # The last check covers the whole model, with its real weights, as it will run.
    with engine.computing():
        comparison = compare(in_fp32=False) if loss_model.bf16 else comparison
        problem = comparison.mismatch()
    if problem is not None:
        if proving.fast_parts():
            proving.give_up_fast_routes(f"in the whole model, {problem}")
        with engine.computing():
            _require_agreement(engine, comparison)


def _without_images(sample: Sample) -> Sample:
    is_text = np.ones(len(sample), dtype=np.bool_)
    for image in sample.images:
        is_text[image.start : image.end] = False
    return Sample(sample.input_ids[is_text], sample.supervised[is_text])


def _check_image(engine: Engine, processor: ImageProcessor, data: Data) -> None:
    """Refuse a family whose loss after an image is not what its own processor and forward pass give."""
    # An image of a few tokens would hide wrong positions or a wrong mask, and a huge one would take long.
    image = min(sample_images(data), key=lambda ref: abs(ref.tokens - _EXAMPLE_TOKENS))
    document, inputs = processor.example(image, "Look at this picture.", "Say in one short sentence what it shows.")
    del inputs["input_ids"]
    documents = [probe_documents([_without_images(document)])[1], document]
    batch = engine.with_pixels(probe_batch(engine.batcher, documents, engine.mesh.cp_rank))
    gather = functools.partial(_gather, engine.mesh)
    with engine.computing(), using(PLAIN):
        problem = StockComparison(engine.loss_model, batch, documents, gather, True, inputs).mismatch()
    if problem is not None:
        raise UserError(
            f"The start-up check failed for {type(engine.model).__name__} on an image: {problem}. Spanloom cannot "
            "train this family on images. To train on the text alone, remove the images in a dataset.transform."
        )


def _require_agreement(engine: Engine, comparison: StockComparison) -> None:
    comparison.require_agreement(may_switch_head=HEAD in engine.execution.auto_keys)
    if engine.execution.chunked_head and not engine.loss_model.options.chunked_head:
        _say(engine, f"{UNKNOWN_LOGITS} Using model.head=stock.")
        engine.choose(chunked_head=False)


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
    """Warn of trainable parameters that got no gradient in the backward pass that has just run."""
    unreached = [name for name, p in engine.model.named_parameters() if p.requires_grad and p.grad is None]
    if unreached and engine.mesh.is_main:
        warn(
            f"{len(unreached)} trained parameter(s) got no gradient in this step, such as {unreached[0]}. "
            "If the model never uses them on text, they will stay as they are."
        )
