"""The check at start: a few short documents through the chosen route and through the stock model."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from app.batching.batcher import Batcher
from app.batching.prefix_tree import MIN_SHARE
from app.config import Side
from app.data.sample import Sample
from app.messages import UserError, first_line
from app.model.forward import ModelWithLoss
from app.model.mixers.attention.function import PlanDropped
from app.model.support import OWN_ATTENTION, configured_window

_LENGTHS = (29, 7, 18, 11)
# The RMS difference of the tokens' losses that counts as rounding, as a share of their spread.
_TOLERANCE_FP32, _TOLERANCE_BF16 = 1e-3, 0.1


def probe_documents(samples: Sequence[Sample]) -> list[Sample]:
    """Made of real samples' openings, and wholly supervised."""
    openings = [samples[index % len(samples)].input_ids[:length] for index, length in enumerate(_LENGTHS)]
    # The second has an opening of its own, and the last shares some of the third's.
    openings[1] = openings[1][::-1]
    openings[3] = np.concatenate([openings[2][: MIN_SHARE + 1], openings[3][::-1]])
    return [Sample(ids, np.arange(len(ids)) > 0) for ids in openings]


def check_at_start(
    loss_model: ModelWithLoss,
    batcher: Batcher,
    documents: Sequence[Sample],
    cp_rank: int,
    longest: int,
    total: Callable[[Tensor], Tensor],
) -> None:
    """Raise UserError unless the scorer gives the stock model's losses. `total` sums over all ranks.

    Every rank calls this, with the scorer in evaluation mode.
    """
    device = loss_model.model.device
    collator = replace(batcher.collator, max_tokens=sum(map(len, documents)) + 2 * batcher.cp + 3, pad_to_length=None)
    whole = replace(batcher, collator=collator).collate(documents, folded=collator.share_prefixes)
    batch = batcher.shard(whole, cp_rank).to(device)
    stock = [loss_model.stock_losses(torch.tensor(d.input_ids.tolist(), device=device)) for d in documents]
    places = batch.position_ids.flatten()[batch.targets.positions]
    expected = torch.nn.utils.rnn.pad_sequence(stock, batch_first=True)[batch.targets.samples, places]
    tolerance = (_TOLERANCE_BF16 if loss_model.bf16 else _TOLERANCE_FP32) * max(torch.cat(stock).std().item(), 0.1)

    def mismatch() -> str | None:
        try:
            with torch.no_grad():
                difference = loss_model(batch, each=True).losses - expected
        except PlanDropped:
            return "its layers do not pass arguments on to attention"
        except torch.OutOfMemoryError:
            raise
        except (AttributeError, RuntimeError, TypeError) as error:  # a model that is put together otherwise
            return f"{type(error).__name__}: {first_line(error)}"
        squares, count = total(torch.stack([difference.square().sum(), expected.new_tensor(len(expected))]))
        gap = (squares / count).sqrt().item()
        return None if gap <= tolerance else f"its losses differ from the stock model's by {gap:.2g}"

    name, options = type(loss_model.model).__name__, loss_model.options
    if not all(losses.isfinite().all() for losses in stock):
        raise UserError(f"The check at start failed: {name}'s own loss is not finite. Check its weights.")
    if problem := mismatch():
        if options.planned_attention:
            fix = OWN_ATTENTION
        elif collator.padding_side is Side.left:
            fix = "It reads the padding before a sample: add collator.padding_side=right."
        else:
            fix = "A token's result depends on the tokens after it, so the model is not causal."
        loss_model.options = replace(options, chunked_head=False)
        if options.chunked_head and mismatch() is None:
            fix = "It changes its logits in a way of its own: add model.head=stock."
        loss_model.options = options
        raise UserError(f"The check at start failed for {name} in this layout: {problem}. {fix}")
    if options.planned_attention:
        _check_layers(loss_model, name, longest)


def _check_layers(loss_model: ModelWithLoss, name: str, longest: int) -> None:
    """What short documents cannot show."""
    if not loss_model.observed.windows:
        raise UserError(f"{name} does not let its attention be replaced. {OWN_ATTENTION}")
    window = configured_window(loss_model.model.config.get_text_config())
    if window is not None and window < longest and loss_model.observed.windows == {None}:
        raise UserError(
            f"{name} has a sliding window of {window} tokens that it does not pass on to attention. "
            f"{OWN_ATTENTION} Or add dataset.max_length={window}."
        )
