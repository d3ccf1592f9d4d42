"""The start-up check compares Spanloom's forward pass with the model's own, on a few short documents."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from app.arithmetic import ceil_div
from app.batching.batcher import Batcher
from app.batching.microbatch import MicroBatch
from app.batching.prefix_tree import MIN_SHARE
from app.data.sample import Sample
from app.messages import UserError, first_line
from app.model.forward import ModelWithLoss
from app.model.support import OWN_ATTENTION
from app.model.traits import Architecture, ModelTraits

_LENGTHS = (29, 7, 18, 11)
# The RMS difference of the tokens' losses that counts as rounding, as a share of their spread.
_TOLERANCE_FP32, _TOLERANCE_BF16 = 1e-3, 0.1
# In bf16, rounding sends a few of an MoE's tokens to other experts. This share of the tokens, the worst, is left out.
_REROUTED_SHARE = 0.1
# What a model with another structure raises.
_MODEL_ERRORS = (AssertionError, AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError)
UNKNOWN_LOGITS = "The model transforms its logits in a way that the chunked head does not know."


class NeedsOwnAttention(UserError):
    def __init__(self, problem: str, other_fix: str = "") -> None:
        super().__init__(f"{problem} {OWN_ATTENTION} {other_fix}".rstrip())
        self.problem = problem


def probe_documents(samples: Sequence[Sample]) -> list[Sample]:
    """Return short, wholly supervised documents made of real samples' first tokens."""
    openings = [samples[index % len(samples)].input_ids[:length] for index, length in enumerate(_LENGTHS)]
    # The second shares no prefix, and the last shares one with the third.
    openings[1] = openings[1][::-1]
    openings[3] = np.concatenate([openings[2][: MIN_SHARE + 1], openings[3][::-1]])
    return [Sample(ids, np.arange(len(ids)) > 0) for ids in openings]


def example_documents(sample: Sample, tokens: int, longest: int) -> list[Sample]:
    """Return documents of about this many tokens in all, each with one target. The last two share a prefix."""
    count = max(ceil_div(tokens, longest), 2)
    length = max(tokens // count, 2)
    rows = [np.resize(np.roll(sample.input_ids, -number), length) for number in range(count)]
    rows.append(np.concatenate([rows[-1][: length // 2], rows[0][: ceil_div(length, 4)]]))
    return [Sample(ids, np.arange(len(ids)) == len(ids) - 1) for ids in rows]


def probe_batch(batcher: Batcher, documents: Sequence[Sample], cp_rank: int) -> MicroBatch:
    """Collate all documents into one micro-batch, which under `packed` ends in a little padding."""
    budget = sum(map(len, documents)) + 2 * batcher.cp + 3
    batcher = replace(batcher, config=replace(batcher.config, max_tokens=budget, pad_to_length=None))
    return batcher.shard(batcher.collate(documents, batcher.config.share_prefixes), cp_rank)


class Outcome(NamedTuple):
    """An outcome is what one rank measured on its part of the documents."""

    differences: Sequence[float] = ()
    tolerance: float = 0.0
    error: str | None = None


class StockComparison:
    """This compares the losses of `batch`, this rank's part of the `documents`, with the stock model's losses.

    Every rank makes the same calls, with the model in evaluation mode. `gather` returns all ranks' outcomes, so all
    reach one verdict. Only in fp32 is the comparison sharp enough to see a small fault.
    """

    def __init__(
        self,
        loss_model: ModelWithLoss,
        batch: MicroBatch,
        documents: Sequence[Sample],
        gather: Callable[[Outcome], list[Outcome]],
        in_fp32: bool,
        images: Mapping[str, Tensor] | None = None,
    ) -> None:
        """`images` are the stock processor's outputs for the last document, if that has an image."""
        self._model, self._gather = loss_model, gather
        self._batch = batch.to(loss_model.model.device)
        self._precision = loss_model.in_fp32 if in_fp32 and loss_model.bf16 else nullcontext
        self._name = type(loss_model.model).__name__
        self._ids = [torch.tensor(d.input_ids.tolist(), device=loss_model.model.device) for d in documents]
        self._firsts = [int(document.supervised.argmax()) or 1 for document in documents]
        self._stock = [
            self._stock_losses(ids, first, images if document.images else None)
            for ids, first, document in zip(self._ids, self._firsts, documents, strict=True)
        ]
        in_bf16 = loss_model.bf16 and not in_fp32
        self._left_out = _REROUTED_SHARE if in_bf16 and ModelTraits(loss_model.model).is_moe else 0.0
        share = _TOLERANCE_BF16 if in_bf16 else _TOLERANCE_FP32
        stock = torch.cat(self._stock)
        spread = stock.square().mean().sqrt().item() if loss_model.is_scorer else max(stock.std().item(), 0.1)
        self._tolerance = share * spread

    def require_agreement(self, may_switch_head: bool) -> None:
        """Refuse a model that disagrees. If only its own head agrees and that is allowed, leave it on that head."""
        self._require_causal()
        options, problem = self._model.options, self.mismatch()
        if problem is None:
            return
        self._model.options = replace(options, chunked_head=False)
        if options.chunked_head and self.mismatch() is None:
            if may_switch_head:
                return
            fix = f"{UNKNOWN_LOGITS} Add model.head=stock."
        elif options.planned_attention:
            self._model.options = options
            raise NeedsOwnAttention(f"The start-up check failed for {self._name} with these settings: {problem}.")
        elif options.left_padded:
            fix = "Left padding changes its results. Add collator.padding_side=right."
        else:
            fix = "A sample's result depends on its padding or on the other rows of its batch."
        self._model.options = options
        raise UserError(f"The start-up check failed for {self._name} with these settings: {problem}. {fix}")

    def _stock_losses(self, ids: Tensor, first: int = 1, images: Mapping[str, Tensor] | None = None) -> Tensor:
        try:
            with self._precision():
                losses = self._model.stock_losses(ids, first, images)
        except (torch.OutOfMemoryError, UserError):
            raise
        except _MODEL_ERRORS as error:
            problem = f"{type(error).__name__}: {first_line(error)}"
            raise UserError(
                f"{self._name}'s own forward pass fails on {'an image' if images else 'plain text'}: {problem}"
            ) from None
        if not losses.isfinite().all():
            raise UserError(f"The start-up check failed: {self._name}'s own loss is not finite. Check its weights.")
        return losses

    def _require_causal(self) -> None:
        """Change the first document's ending, and refuse the model if the earlier tokens' losses change."""
        ids, kept = self._ids[0].clone(), len(self._ids[0]) // 2
        ids[kept + 1 :] = ids[0]
        if kept and self._problem(self._outcome((self._stock_losses(ids) - self._stock[0])[:kept])):
            raise UserError(
                f"{self._name} is not causal with this config: a token's result depends on the tokens after it."
            )

    def mismatch(self) -> str | None:
        """Return a clause that says how Spanloom's forward pass differs or fails on any rank, if it does."""
        batch = self._batch
        firsts = batch.position_ids.new_tensor(self._firsts)[batch.targets.samples]
        positions = batch.position_ids.flatten()[batch.targets.positions] + (not self._model.is_scorer) - firsts
        expected = torch.nn.utils.rnn.pad_sequence(self._stock, batch_first=True)[batch.targets.samples, positions]
        try:
            with self._precision():
                outcome = self._outcome(self._model.checked_values(batch) - expected)
        except torch.OutOfMemoryError:
            raise
        except _MODEL_ERRORS as error:
            outcome = Outcome(error=f"{type(error).__name__}: {first_line(error)}")
        return self._problem(outcome)

    def _outcome(self, difference: Tensor) -> Outcome:
        return Outcome(difference.tolist(), self._tolerance)

    def _problem(self, own: Outcome) -> str | None:
        outcomes = self._gather(own)
        if error := next((outcome.error for outcome in outcomes if outcome.error), None):
            return error
        errors = np.sort(np.square([difference for each in outcomes for difference in each.differences]))
        left_out = int(self._left_out * len(errors)) if np.isfinite(errors).all() else 0
        gap = np.sqrt(errors[: len(errors) - left_out].mean())
        agrees = gap <= outcomes[0].tolerance
        return None if agrees else f"its losses differ from those of its own forward pass by {gap:.2g}"


def require_planned_attention(loss_model: ModelWithLoss, longest: int) -> None:
    """Refuse what short documents cannot show, judging by the arguments that the layers passed to attention."""
    name, observed = type(loss_model.model).__name__, loss_model.observed
    if not observed.windows and not observed.recurrent:
        raise NeedsOwnAttention(f"{name} does not support transformers' custom attention functions.")
    if observed.unknown:
        raise NeedsOwnAttention(
            f"{name} gives its attention `{min(observed.unknown)}`, which Spanloom does not follow."
        )
    window = Architecture(loss_model.model.config).sliding_window
    if window is not None and window < longest and observed.windows == {None}:
        raise NeedsOwnAttention(
            f"{name} has a sliding window of {window} tokens that it does not pass on to attention.",
            f"Or add dataset.max_length={window}.",
        )
