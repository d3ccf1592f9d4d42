"""The start-up check: a few short documents go through Spanloom's forward pass and through the model's own."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from app.batching.batcher import Batcher
from app.batching.microbatch import MicroBatch
from app.batching.prefix_tree import MIN_SHARE
from app.data.sample import Sample
from app.messages import UserError, first_line
from app.model.forward import ModelWithLoss
from app.model.mixers.attention.function import PlanDropped
from app.model.support import OWN_ATTENTION
from app.model.traits import Architecture

_LENGTHS = (29, 7, 18, 11)
# The RMS difference of the tokens' losses that counts as rounding, as a share of their spread.
_TOLERANCE_FP32, _TOLERANCE_BF16 = 1e-3, 0.1


def probe_documents(samples: Sequence[Sample]) -> list[Sample]:
    """Made of real samples' first tokens, and wholly supervised."""
    openings = [samples[index % len(samples)].input_ids[:length] for index, length in enumerate(_LENGTHS)]
    # The second shares no prefix, and the last shares one with the third.
    openings[1] = openings[1][::-1]
    openings[3] = np.concatenate([openings[2][: MIN_SHARE + 1], openings[3][::-1]])
    return [Sample(ids, np.arange(len(ids)) > 0) for ids in openings]


def probe_batch(batcher: Batcher, documents: Sequence[Sample], cp_rank: int) -> MicroBatch:
    """All in one micro-batch, which under `packed` ends in a little padding."""
    budget = sum(map(len, documents)) + 2 * batcher.cp + 3
    batcher = replace(batcher, config=replace(batcher.config, max_tokens=budget, pad_to_length=None))
    return batcher.shard(batcher.collate(documents, batcher.config.share_prefixes), cp_rank)


def require_stock_losses(
    loss_model: ModelWithLoss,
    batch: MicroBatch,
    documents: Sequence[Sample],
    all_reduce_sum: Callable[[Tensor], Tensor],
) -> None:
    """`batch` is this rank's part of the `documents`. Every rank calls this, with the model in evaluation mode."""
    name, device, options = type(loss_model.model).__name__, loss_model.model.device, loss_model.options
    stock = [loss_model.stock_losses(torch.tensor(d.input_ids.tolist(), device=device)) for d in documents]
    if not all(losses.isfinite().all() for losses in stock):
        raise UserError(f"The start-up check failed: {name}'s own loss is not finite. Check its weights.")
    batch = batch.to(device)
    positions = batch.position_ids.flatten()[batch.targets.positions]
    expected = torch.nn.utils.rnn.pad_sequence(stock, batch_first=True)[batch.targets.samples, positions]
    spread = max(torch.cat(stock).std().item(), 0.1)
    tolerance = spread * (_TOLERANCE_BF16 if loss_model.bf16 else _TOLERANCE_FP32)

    def mismatch() -> str | None:
        try:
            with torch.no_grad():
                difference = loss_model(batch, reduction="none").cross_entropy - expected
        except PlanDropped:
            return "its layers do not pass keyword arguments on to attention"
        except torch.OutOfMemoryError:
            raise
        except (AttributeError, RuntimeError, TypeError) as error:  # a model with another structure
            return f"{type(error).__name__}: {first_line(error)}"
        squares, count = all_reduce_sum(torch.stack([difference.square().sum(), expected.new_tensor(len(expected))]))
        gap = (squares / count).sqrt().item()
        return None if gap <= tolerance else f"its losses differ from those of its own forward pass by {gap:.2g}"

    problem = mismatch()
    if problem is None:
        return
    if options.planned_attention:
        fix = OWN_ATTENTION
    elif options.left_padded:
        fix = "Left padding changes its results. Add collator.padding_side=right."
    else:
        fix = "A token's result depends on the tokens after it, so the model is not causal."
    loss_model.options = replace(options, chunked_head=False)
    if options.chunked_head and mismatch() is None:
        fix = "It transforms its logits in a way that Spanloom's loss does not know. Add model.head=stock."
    loss_model.options = options
    raise UserError(f"The start-up check failed for {name} with these settings: {problem}. {fix}")


def require_planned_attention(loss_model: ModelWithLoss, longest: int) -> None:
    """What short documents cannot show, from what the layers asked of attention during their pass."""
    name, windows = type(loss_model.model).__name__, loss_model.observed.windows
    if not windows:
        raise UserError(f"{name} does not support transformers' custom attention functions. {OWN_ATTENTION}")
    window = Architecture(loss_model.model.config).sliding_window
    if window is not None and window < longest and windows == {None}:
        raise UserError(
            f"{name} has a sliding window of {window} tokens that it does not pass on to attention. "
            f"{OWN_ATTENTION} Or add dataset.max_length={window}."
        )
