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
from app.model.mixers.scan import has_fused_kernels
from app.model.support import OWN_ATTENTION
from app.model.traits import Architecture, ModelTraits

_LENGTHS = (29, 7, 18, 11)
# The RMS difference of the tokens' losses that counts as rounding, as a share of their spread.
_TOLERANCE_FP32, _TOLERANCE_BF16 = 1e-3, 0.1
# What a model with another structure raises.
_MODEL_ERRORS = (AssertionError, AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError)
UNKNOWN_LOGITS = "The model transforms its logits in a way that the chunked head does not know."


class NeedsOwnAttention(UserError):
    def __init__(self, problem: str, other_fix: str = "") -> None:
        super().__init__(f"{problem} {OWN_ATTENTION} {other_fix}".rstrip())
        self.problem = problem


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
    """`batch` is this rank's part of the `documents`. Every rank calls this, with the model in evaluation mode.

    It switches to the model's own head if the options allow that, and only that agrees.
    """
    batch = batch.to(loss_model.model.device)
    # In bf16 the check covers the kernels that will run. Only in fp32 is it sharp enough to see a small fault.
    # flash-linear-attention's kernels, which the model's own pass would use, are not exact in fp32.
    inexact = batch.input_ids.is_cuda and has_fused_kernels() and ModelTraits(loss_model.model).is_recurrent
    if loss_model.bf16 and not inexact:
        with loss_model.in_fp32():
            _Comparison(loss_model, batch, documents, all_reduce_sum, _TOLERANCE_FP32).require_agreement()
        loss_model.observed.slow.clear()
    tolerance = _TOLERANCE_BF16 if loss_model.bf16 or inexact else _TOLERANCE_FP32
    _Comparison(loss_model, batch, documents, all_reduce_sum, tolerance).require_agreement()


class _Comparison:
    def __init__(
        self,
        loss_model: ModelWithLoss,
        batch: MicroBatch,
        documents: Sequence[Sample],
        all_reduce_sum: Callable[[Tensor], Tensor],
        tolerance: float,
    ) -> None:
        self._model, self._batch, self._all_reduce_sum = loss_model, batch, all_reduce_sum
        self._name = type(loss_model.model).__name__
        self._ids = [torch.tensor(d.input_ids.tolist(), device=batch.input_ids.device) for d in documents]
        self._stock = list(map(self._stock_losses, self._ids))
        self._tolerance = tolerance * max(torch.cat(self._stock).std().item(), 0.1)

    def require_agreement(self) -> None:
        self._require_causal()
        options, problem = self._model.options, self._mismatch()
        if problem is None:
            return
        self._model.options = replace(options, chunked_head=False)
        if options.chunked_head and self._mismatch() is None:
            if options.may_switch_head:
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

    def _stock_losses(self, ids: Tensor) -> Tensor:
        try:
            losses = self._model.stock_losses(ids)
        except (torch.OutOfMemoryError, UserError):
            raise
        except _MODEL_ERRORS as error:
            problem = f"{type(error).__name__}: {first_line(error)}"
            raise UserError(f"{self._name}'s own forward pass fails on plain text: {problem}") from None
        if not losses.isfinite().all():
            raise UserError(f"The start-up check failed: {self._name}'s own loss is not finite. Check its weights.")
        return losses

    def _require_causal(self) -> None:
        """The first document again, with another ending."""
        ids, kept = self._ids[0].clone(), len(self._ids[0]) // 2
        ids[kept + 1 :] = ids[0]
        if kept and self._gap((self._stock_losses(ids) - self._stock[0])[:kept]) > self._tolerance:
            raise UserError(
                f"{self._name} is not causal with this config: a token's result depends on the tokens after it."
            )

    def _mismatch(self) -> str | None:
        batch = self._batch
        positions = batch.position_ids.flatten()[batch.targets.positions]
        expected = torch.nn.utils.rnn.pad_sequence(self._stock, batch_first=True)[batch.targets.samples, positions]
        try:
            with torch.no_grad():
                difference = self._model(batch, reduction="none").cross_entropy - expected
        except torch.OutOfMemoryError:
            raise
        except _MODEL_ERRORS as error:
            return f"{type(error).__name__}: {first_line(error)}"
        gap = self._gap(difference)
        return None if gap <= self._tolerance else f"its losses differ from those of its own forward pass by {gap:.2g}"

    def _gap(self, difference: Tensor) -> float:
        """The RMS over all ranks."""
        own = torch.stack([difference.square().sum(), difference.new_tensor(len(difference))])
        squares, count = self._all_reduce_sum(own)
        return (squares / count).sqrt().item()


def require_planned_attention(loss_model: ModelWithLoss, longest: int) -> None:
    """What short documents cannot show, from what the layers asked of attention during their pass."""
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
