"""The module that the ranks wrap: a causal LM from a micro-batch to its loss."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, GenerationConfig, PreTrainedModel

from app.batching.microbatch import MicroBatch, Targets
from app.compat.attention import use_flash
from app.compat.models import attention_implementation, cache_argument, can_replace_attention
from app.config.routes import PLAIN
from app.model.experts.aux_loss import summed_aux_loss
from app.model.experts.load import ExpertLoad
from app.model.head import ChunkedHead, LogitTransform
from app.model.kernels.switch import using
from app.model.layers import LayerRunner
from app.model.mixers.attention.function import PLANNED
from app.model.mixers.context import AllToAll, MixerContext, Observed, following
from app.model.precision import Fp32Pass, autocast
from app.model.traits import Architecture, ModelTraits

Reduction = Literal["sum", "weighted_sum", "none"]


@dataclass(frozen=True)
class ForwardOptions:
    planned_attention: bool
    """Whether attention follows the micro-batch's plan. Otherwise it is the model's own, over padded rows."""
    chunked_head: bool
    left_padded: bool = False
    aux_loss: bool = False
    may_switch_head: bool = False
    """Whether the start-up check may take the model's own head, if only that agrees with the model."""
    may_switch_attention: bool = False
    """Likewise for the model's own attention, over padded rows."""


class Losses(NamedTuple):
    cross_entropy: Tensor
    """Summed over the targets, or one for each."""
    aux: Tensor
    """An MoE's auxiliary loss times the number of tokens, if the options ask for it. Otherwise 0."""
    correct: Tensor | None = None
    """In evaluation, whether each target is the model's first choice."""


class ModelWithLoss(nn.Module):
    """`forward` goes as far as the loss, because FSDP sees no use of a weight outside of it."""

    def __init__(
        self, model: PreTrainedModel, options: ForwardOptions, bf16: bool, all_to_all: AllToAll | None = None
    ) -> None:
        super().__init__()
        self.model = model
        self.options = options
        self.bf16 = bf16
        self.layers = LayerRunner(model)
        self.observed = Observed()
        self.expert_load = ExpertLoad(model)
        self._all_to_all = all_to_all
        self._traits, self._architecture = ModelTraits(model), Architecture(model.config)
        self._backbone = (self._traits.backbone,)  # in a tuple, so that it is not a submodule twice
        self.transform = LogitTransform(self._architecture.logit_scale, self._architecture.logit_softcap)
        self._own_attention = attention_implementation(self._backbone[0])
        self._takes_positions = self._traits.takes_positions
        self.in_fp32 = Fp32Pass(model, [*self._traits.decoder_layers, *self._traits.experts.values()])
        if options.planned_attention:
            set_attention(self.model, PLANNED)

    def forward(self, *batches: MicroBatch, reduction: Reduction = "sum") -> Losses:
        """With no reduction, the targets' losses come batch by batch. Without gradients there is never one."""
        losses, aux, correct = zip(*(self._losses(batch, reduction) for batch in batches), strict=True)
        if not torch.is_grad_enabled():
            return Losses(torch.cat(losses), torch.stack(aux).sum(), torch.cat(correct))
        return Losses(torch.cat(losses) if reduction == "none" else torch.stack(losses).sum(), torch.stack(aux).sum())

    def _inputs(self, batch: MicroBatch) -> dict[str, Any]:
        options = self.options
        inputs: dict[str, Any] = {"input_ids": batch.input_ids, "use_cache": False}
        if options.aux_loss:
            inputs["output_router_logits"] = True
        if not options.planned_attention:
            if not options.left_padded and batch.input_ids.shape[1] <= self._architecture.safe_width:
                # No token sees the padding after it, and without a mask SDPA can use FlashAttention. The positions
                # stay out too: transformers would take the padding's zeros for packed samples, and build a mask.
                return inputs
            # A row of nothing but padding attends to it, since a softmax over no keys is not a number.
            inputs["attention_mask"] = (~batch.padding_mask | batch.padding_mask.all(1, keepdim=True)).long()
        if self._takes_positions:
            inputs["position_ids"] = batch.position_ids
        return inputs

    def _losses(self, batch: MicroBatch, reduction: Reduction) -> Losses:
        inputs, positions = self._inputs(batch), batch.targets.positions
        context = MixerContext(batch, self._all_to_all, self.observed) if self.options.planned_attention else None
        with self._autocast(), self.in_fp32.outside_layers(), following(context), self.expert_load.counting(batch.uses):
            if self.options.chunked_head:
                outputs = self._backbone[0](**inputs)
                hidden = outputs[0].flatten(0, 1).index_select(0, positions)
                losses, correct = self._from_hidden(hidden, batch.targets, reduction)
            else:
                outputs = self.model(**inputs)
                losses, correct = _from_logits(outputs.logits.flatten(0, 1)[positions], batch.targets, reduction)
        if not self.options.aux_loss:
            return Losses(losses, losses.new_zeros(()), correct)
        router_logits, chosen = getattr(outputs, "router_logits", None), self._architecture.sizes.experts
        return Losses(losses, summed_aux_loss(router_logits, batch.uses.flatten(), chosen), correct)

    def _from_hidden(self, hidden: Tensor, targets: Targets, reduction: Reduction) -> tuple[Tensor, Tensor | None]:
        arguments = hidden, self._traits.head.weight, self._traits.head_bias, targets.tokens
        head = ChunkedHead(self.transform, self.layers.memory.tiled)
        if not torch.is_grad_enabled():
            return head.scores(*arguments)
        if reduction == "none":
            return head.token_losses(*arguments), None
        return head.summed_loss(*arguments, targets.weights if reduction == "weighted_sum" else None), None

    @torch.no_grad()
    def stock_losses(self, input_ids: Tensor) -> Tensor:
        """The loss of each token after the first, from the model's own forward pass on one document."""
        with using(PLAIN), self.own_attention(), self._autocast(), self.in_fp32.outside_layers():
            logits = self.model(input_ids=input_ids[None], use_cache=False).logits[0, :-1]
        return F.cross_entropy(logits.float(), input_ids[1:], reduction="none")

    @torch.no_grad()
    def generate(self, prompts: Tensor, mask: Tensor, settings: GenerationConfig, synced: bool, shared: int) -> Tensor:
        """The tokens that follow some prompts, whose first `shared` tokens are the same and are computed once.

        Any padding comes right after those. `synced` keeps the ranks of a sharded model in step.
        """
        with self.own_attention(), self._autocast():
            inputs: dict[str, Any] = {"attention_mask": mask}
            if shared:
                outputs = self._backbone[0](prompts[:1, :shared], use_cache=True)
                [cache] = (value for value in outputs.values() if isinstance(value, Cache))
                cache.batch_repeat_interleave(len(prompts))
                inputs |= cache_argument(cache)
            output = self.model.generate(prompts, **inputs, generation_config=settings, synced_gpus=synced)
        return output[:, prompts.shape[1] :]

    @contextmanager
    def own_attention(self) -> Iterator[None]:
        current = attention_implementation(self._backbone[0])
        set_attention(self.model, self._own_attention)
        use_flash(None)  # SDPA would also run FlashAttention 3 or 4, in a way that was not proved
        try:
            yield
        finally:
            set_attention(self.model, current)

    def keep_own_attention(self) -> None:
        """From here on, the micro-batches must be padded rows."""
        self.options = replace(self.options, planned_attention=False)
        set_attention(self.model, self._own_attention)

    def _autocast(self) -> AbstractContextManager[object]:
        """The weights are bf16 already. This is for models that mix an fp32 buffer into their activations."""
        return autocast(self.model.device, self.bf16 and not self.in_fp32.active)


def set_attention(model: PreTrainedModel, name: str) -> None:
    """Give the language model a registered attention function. A wrapper's towers keep theirs."""
    backbone: Any = ModelTraits(model).backbone
    if can_replace_attention(backbone) and attention_implementation(backbone) != name:
        (backbone if Architecture(model.config).is_wrapper else model).set_attn_implementation(name)


def _from_logits(logits: Tensor, targets: Targets, reduction: Reduction) -> tuple[Tensor, Tensor | None]:
    losses = F.cross_entropy(logits.float(), targets.tokens, reduction="none")
    if not torch.is_grad_enabled():
        return losses, logits.argmax(dim=-1) == targets.tokens
    if reduction == "weighted_sum" and targets.weights is not None:
        losses = losses * targets.weights
    return (losses if reduction == "none" else losses.sum()), None
