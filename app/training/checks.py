"""The checks of a model on its ranks. Every rank makes the same calls."""

from collections.abc import Sequence
from dataclasses import replace

from app.config import Layout
from app.data.corpus import Corpus
from app.data.sample import Sample
from app.messages import say, warn
from app.model.check import (
    UNKNOWN_LOGITS,
    NeedsOwnAttention,
    probe_batch,
    probe_documents,
    require_planned_attention,
    require_stock_losses,
)
from app.training.engine import Engine


def check_start(engine: Engine, corpus: Corpus, longest: int) -> None:
    """The start-up check: refuse a model whose losses would not be those of its own forward pass.

    Where the user has left the collator or the head open, it takes the model's own attention or head instead.
    """
    documents = probe_documents([corpus.sample(index) for index in range(min(len(corpus.lengths), 4))])
    options, switches = engine.loss_model.options, []
    try:
        _compare_with_stock(engine, documents, longest)
    except NeedsOwnAttention as refusal:
        if not options.may_switch_attention:
            raise
        switches.append(f"{refusal.problem} Using collator=bshd.")
        engine.batcher = replace(
            engine.batcher, config=replace(engine.batcher.config, layout=Layout.bshd, share_prefixes=False)
        )
        engine.loss_model.keep_own_attention()
        _compare_with_stock(engine, documents, longest)
    if options.chunked_head and not engine.loss_model.options.chunked_head:
        switches.append(f"{UNKNOWN_LOGITS} Using model.head=stock.")
    if engine.mesh.is_main:
        for text in switches:
            say(text)
        for text in sorted(engine.loss_model.observed.slow):
            warn(text)


def _compare_with_stock(engine: Engine, documents: Sequence[Sample], longest: int) -> None:
    batch = probe_batch(engine.batcher, documents, engine.mesh.cp_rank)
    with engine.evaluating(), engine.parallel.computing():
        require_stock_losses(engine.loss_model, batch, documents, engine.mesh.all_reduce_sum)
    if engine.loss_model.options.planned_attention:
        require_planned_attention(engine.loss_model, longest)


def check_gradients(engine: Engine) -> None:
    """After a backward pass: name the parameters that are meant to train, and that nothing has reached."""
    unreached = [name for name, p in engine.model.named_parameters() if p.requires_grad and p.grad is None]
    if unreached and engine.mesh.is_main:
        warn(
            f"{len(unreached)} trained parameter(s) got no gradient in this step, such as {unreached[0]}. "
            "If the model never uses them on text, they will stay as they are."
        )
