"""The module that the ranks wrap: a causal LM from a micro-batch to its loss."""

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel

from app.batching.microbatch import MicroBatch
from app.config import Config, Head, Layout, Side
from app.model.head import ChunkedHead, LogitTransform
from app.model.layers import LayerRunner
from app.model.mixers.attention.function import PLANNED, Observed, PlanContext
from app.model.mixers.attention.shared_keys import AllToAll
from app.model.moe import summed_aux_loss
from app.model.positions import safe_width
from app.model.precision import autocast
from app.objectives.bidirectional import has_spans


@dataclass(frozen=True)
class ForwardOptions:
    """How a micro-batch goes through the model."""

    planned_attention: bool
    chunked_head: bool
    left_padded: bool = False
    aux_loss: bool = False

    @classmethod
    def of(cls, config: Config) -> "ForwardOptions":
        own_attention = (
            config.collator.layout is Layout.bshd and config.parallel.cp == 1 and not has_spans(config.objective)
        )
        chunked, balances = config.model.head is Head.chunked, config.objective.balance_weight > 0
        return cls(not own_attention, chunked, config.collator.padding_side is Side.left, balances)


class Losses(NamedTuple):
    losses: Tensor
    """Summed over a micro-batch's targets, or one for each."""
    balance: Tensor
    """The experts' balancing loss times the number of tokens, where the route asks for it; otherwise 0."""


class ModelWithLoss(nn.Module):
    """`forward` goes as far as the loss: FSDP sees no use of a weight outside of it."""

    def __init__(
        self, model: PreTrainedModel, options: ForwardOptions, bf16: bool, all_to_all: AllToAll | None = None
    ) -> None:
        super().__init__()
        self.model = model
        self.options = options
        self.bf16 = bf16
        self.layers = LayerRunner(model)
        self.observed = Observed()
        self._all_to_all = all_to_all
        self._transform = LogitTransform.of(model.config.get_text_config())
        self._safe_width = safe_width(model.config.get_text_config())
        self._own_attention: str = model.config._attn_implementation
        self._takes_positions = "position_ids" in inspect.signature(model.forward).parameters
        if options.planned_attention:
            model.set_attn_implementation(PLANNED)

    def forward(self, *batches: MicroBatch, each: bool = False) -> Losses:
        """`each` gives a loss for each target, through the batches in turn."""
        losses, balances = zip(*(self._score(batch, each) for batch in batches), strict=True)
        return Losses(torch.cat(losses) if each else torch.stack(losses).sum(), torch.stack(balances).sum())

    def _inputs(self, batch: MicroBatch) -> dict[str, Any]:
        options = self.options
        inputs: dict[str, Any] = {"input_ids": batch.input_ids, "use_cache": False}
        if options.aux_loss:
            inputs["output_router_logits"] = True
        if options.planned_attention:
            inputs["spanloom"] = PlanContext(batch.plan, self._all_to_all, self.observed)
        elif options.left_padded or batch.input_ids.shape[1] > self._safe_width:
            # A row of nothing but padding attends to it, since a softmax over no keys is not a number.
            inputs["attention_mask"] = (~batch.padding_mask | batch.padding_mask.all(1, keepdim=True)).long()
        else:
            # No token sees the padding after it, and without a mask SDPA can use FlashAttention. The positions
            # stay out too: transformers would take the padding's zeros for packed samples, and build a mask.
            return inputs
        if self._takes_positions:
            inputs["position_ids"] = batch.position_ids
        return inputs

    def _score(self, batch: MicroBatch, each: bool) -> Losses:
        inputs = self._inputs(batch)
        positions, tokens = batch.targets.positions, batch.targets.tokens
        with self._autocast():
            if self.options.chunked_head:
                outputs = self.model.base_model(**inputs)
                hidden, head = outputs[0].flatten(0, 1).index_select(0, positions), self.model.get_output_embeddings()
                bias = getattr(head, "original_module", head).bias  # peft wraps a head that has trained rows
                chunked = ChunkedHead(self._transform, compiled=self.layers.compile and torch.is_grad_enabled())
                losses = (chunked.token_losses if each else chunked.summed_loss)(hidden, head.weight, bias, tokens)
            else:
                outputs = self.model(**inputs)
                logits = outputs.logits.flatten(0, 1)[positions]
                losses = F.cross_entropy(logits.float(), tokens, reduction="none" if each else "sum")
        if not self.options.aux_loss:
            return Losses(losses, losses.new_zeros(()))
        chosen = self.model.config.get_text_config().num_experts_per_tok
        return Losses(losses, summed_aux_loss(getattr(outputs, "router_logits", None), batch.uses.flatten(), chosen))

    @torch.no_grad()
    def stock_losses(self, input_ids: Tensor) -> Tensor:
        """The loss of each token after the first, from the model's own forward pass on one document."""
        with self.own_attention(), self._autocast():
            logits = self.model(input_ids=input_ids[None], use_cache=False).logits[0, :-1]
        return F.cross_entropy(logits.float(), input_ids[1:], reduction="none")

    @torch.no_grad()
    def generate(self, prompt: Tensor, settings: GenerationConfig, in_step: bool) -> Tensor:
        """The tokens that follow a prompt. `in_step` keeps the ranks of a sharded model together."""
        with self.own_attention(), self._autocast():
            mask = torch.ones_like(prompt[None])
            output = self.model.generate(
                prompt[None], attention_mask=mask, generation_config=settings, synced_gpus=in_step
            )
        return output[0, len(prompt) :]

    @contextmanager
    def own_attention(self) -> Iterator[None]:
        current = self.model.config._attn_implementation
        self.model.set_attn_implementation(self._own_attention)
        try:
            yield
        finally:
            self.model.set_attn_implementation(current)

    def _autocast(self) -> AbstractContextManager[object]:
        """The weights are bf16 already. This is for models that mix an fp32 buffer into their activations."""
        return autocast(self.model.device, self.bf16)
