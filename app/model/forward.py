"""This module runs a model from a micro-batch to its loss, as one `nn.Module` that FSDP can wrap."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, GenerationConfig, PreTrainedModel

from app.batching.microbatch import MicroBatch, Targets
from app.compat.attention import use_flash
from app.compat.models import attention_implementation, cache_argument, can_replace_attention
from app.config.execution import PLAIN
from app.model.experts.balance import ExpertLoad, summed_aux_loss
from app.model.heads import ChunkedHead, LogitTransform, ObjectiveHead
from app.model.kernels.linear import ADAPTER_NAME
from app.model.kernels.switch import using
from app.model.layers import LayerRunner
from app.model.mixers.attention.function import PLANNED
from app.model.mixers.context import AllToAll, MixerContext, Observed, following
from app.model.precision import Fp32Pass, autocast
from app.model.traits import Architecture, ModelTraits
from app.model.vision.embedding import ImageEmbedder

Reduction = Literal["sum", "weighted_sum", "none"]


@dataclass(frozen=True)
class ForwardOptions:
    planned_attention: bool
    """If this is true, attention follows the micro-batch's plan. Otherwise it is the model's own, over padded rows."""
    chunked_head: bool
    left_padded: bool = False
    aux_loss: bool = False


class Losses(NamedTuple):
    cross_entropy: Tensor
    """The cross-entropy is summed over the targets, or has a value for each."""
    aux: Tensor
    """This is an MoE's auxiliary loss times the number of tokens, or 0 if the options do not ask for it."""
    correct: Tensor | None = None
    """Without gradients, this tells whether each target is the model's first choice."""
    of_head: Tensor | None = None
    """These are the results of the objective's own head, with a row for each target or, if it sums them, one row."""


class ModelWithLoss(nn.Module):
    """`forward` goes as far as the loss, because FSDP sees no use of a weight outside of it."""

    def __init__(
        self, model: PreTrainedModel, options: ForwardOptions, bf16: bool, all_to_all: AllToAll | None = None
    ) -> None:
        super().__init__()
        self.model = model
        self.bf16 = bf16
        self.layers = LayerRunner(model)
        self.observed = Observed()
        self.expert_load = ExpertLoad(model)
        self._all_to_all = all_to_all
        self._traits, self._architecture = ModelTraits(model), Architecture(model.config)
        self._backbone = (self._traits.backbone,)  # in a tuple, so that it is not a submodule twice
        self._images = ImageEmbedder(model, all_to_all) if self._traits.vision_parts else None
        self.is_scorer = self._traits.is_scorer
        self.transform = LogitTransform(self._architecture.logit_scale, self._architecture.logit_softcap)
        self._own_attention = attention_implementation(self._backbone[0])
        self._takes_positions = self._traits.takes_positions
        self.in_fp32 = Fp32Pass(model, [*self._traits.decoder_layers, *self._traits.experts.values()])
        self.configure(options)

    def configure(self, options: ForwardOptions) -> None:
        self.options = options
        set_attention(self.model, PLANNED if options.planned_attention else self._own_attention)

    def forward(
        self, *batches: MicroBatch, reduction: Reduction | None = "sum", head: ObjectiveHead | None = None
    ) -> Losses:
        """Without gradients the cross-entropy is never reduced. With a `reduction` of None it is not computed.

        A model that scores samples has no cross-entropy. Its logits are the scores, and only the `head` gets them.
        """
        starts = itertools.accumulate((len(batch.targets.tokens) for batch in batches), initial=0)
        found = [self._losses(batch, reduction, head, start) for batch, start in zip(batches, starts, strict=False)]
        losses, aux, correct, of_head = zip(*found, strict=True)
        joined = (None if parts[0] is None else torch.cat(parts) for parts in (correct, of_head))
        cross_entropy = torch.cat(losses) if losses[0].ndim else torch.stack(losses).sum()
        return Losses(cross_entropy, torch.stack(aux).sum(), *joined)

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

    def _losses(self, batch: MicroBatch, reduction: Reduction | None, head: ObjectiveHead | None, start: int) -> Losses:
        """`start` is the number of targets in the pass's earlier micro-batches."""
        inputs, targets, options = self._inputs(batch), batch.targets, self.options
        context = MixerContext(batch, self._all_to_all, self.observed) if options.planned_attention else None
        reads_hidden = head is not None and head.reads_hidden
        losses, correct, of_head = targets.tokens.new_zeros((), dtype=torch.float32), None, None

        def function(values: Tensor, rows: slice) -> Tensor:
            assert head is not None
            with torch.autocast(values.device.type, enabled=False):
                return head.function(values, slice(start + rows.start, start + rows.stop))

        with (
            self._autocast(),
            self.in_fp32.outside_layers(),
            self._with_images(batch) as body,
            following(context),
            self.expert_load.counting(batch.uses),
        ):
            if options.chunked_head or reads_hidden or self.is_scorer:
                outputs = body(**inputs)
                hidden = outputs[0].flatten(0, 1).index_select(0, targets.positions)
                if reads_hidden:
                    of_head = function(hidden, slice(0, len(hidden)))
                elif head is not None and self.is_scorer:
                    of_head = function(self._scores(hidden), slice(0, len(hidden)))
                elif head is not None:
                    apply = self._head.summed if head.is_summed else self._head.mapped
                    of_head = apply(*self._head_operands(hidden), function)
                if reduction is not None and options.chunked_head and not self.is_scorer:
                    losses, correct = self._from_hidden(hidden, targets, reduction)
            else:
                outputs = self.model(**inputs)
                logits = outputs.logits.flatten(0, 1)[targets.positions].float()
                of_head = None if head is None else function(logits, slice(0, len(logits)))
                if reduction is not None:
                    losses, correct = _from_logits(logits, targets, reduction)
        if not options.aux_loss:
            return Losses(losses, losses.new_zeros(()), correct, of_head)
        router_logits, chosen = getattr(outputs, "router_logits", None), self._architecture.sizes.experts
        return Losses(losses, summed_aux_loss(router_logits, batch.uses.flatten(), chosen), correct, of_head)

    def _scores(self, hidden: Tensor) -> Tensor:
        """The product is in fp32, since in bf16 two close scores would come out equal."""
        head = self._traits.head
        with torch.autocast(hidden.device.type, enabled=False):
            return F.linear(hidden.float(), head.weight.float(), None if head.bias is None else head.bias.float())

    @contextmanager
    def _with_images(self, batch: MicroBatch) -> Iterator[nn.Module]:
        """Yield the module that maps the batch's token ids, and any images, to the last hidden states."""
        if self._images is None:
            yield self._backbone[0]
            return
        with self._images.embedding(batch.images, self.layers.memory.activation_checkpointing):
            yield self._images.wrapper

    def _for_tower(self, inputs: Mapping[str, Tensor] | None) -> dict[str, Any]:
        return {} if self._images is None or not inputs else self._images.in_tower_type(inputs)

    @property
    def _head(self) -> ChunkedHead:
        return ChunkedHead(self.transform, self.layers.memory.tiled)

    def _head_operands(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the inputs, weight and bias of the one product that gives the logits.

        An adapter on the head widens that product by its rank: x W' + (x A') B' is [x, x A'] [W, B]'.
        """
        head: Any = self._traits.head
        weight = head.weight
        bias = self._traits.head_bias
        if not hasattr(head, "lora_A"):
            return hidden, weight, bias
        second = head.lora_B[ADAPTER_NAME]
        scaling = head.scaling[ADAPTER_NAME]
        hidden = hidden.to(weight.dtype)
        low = head.lora_A[ADAPTER_NAME](head.lora_dropout[ADAPTER_NAME](hidden)) * scaling
        if second.bias is not None:
            bias = second.bias * scaling + (0 if bias is None else bias)
        return torch.cat([hidden, low], dim=1), torch.cat([weight, second.weight], dim=1), bias

    def _from_hidden(self, hidden: Tensor, targets: Targets, reduction: Reduction) -> tuple[Tensor, Tensor | None]:
        head = self._head
        arguments = (*self._head_operands(hidden), targets.tokens)
        if not torch.is_grad_enabled():
            return head.scores(*arguments)
        if reduction == "none":
            return head.token_losses(*arguments), None
        return head.summed_loss(*arguments, targets.weights if reduction == "weighted_sum" else None), None

    @torch.no_grad()
    def checked_values(self, batch: MicroBatch) -> Tensor:
        """Return what the start-up check compares with `stock_losses`, for each of the batch's targets."""
        if self.is_scorer:
            return self(batch, reduction=None, head=ObjectiveHead(lambda scores, _: scores[:, 0], False)).of_head
        return self(batch, reduction="none").cross_entropy

    @torch.no_grad()
    def stock_losses(self, input_ids: Tensor, first: int = 1, images: Mapping[str, Tensor] | None = None) -> Tensor:
        """Return the loss of each token from `first` on, from the model's own forward pass on one document.

        `images` are the processor's other outputs for the document. A model that scores gives each token's first score.
        """
        kept = len(input_ids) - first + 1
        with using(PLAIN), self.own_attention(), self._autocast(), self.in_fp32.outside_layers():
            if self.is_scorer:
                found: list[Tensor] = []
                with self._traits.head.register_forward_hook(lambda _, __, scores: found.append(scores)):
                    self.model(input_ids=input_ids[None], use_cache=False, **self._for_tower(images))
                return found[0][0, first:, 0].float()
            inputs = self._for_tower(images) | ({"logits_to_keep": kept} if images else {})
            logits = self.model(input_ids=input_ids[None], use_cache=False, **inputs).logits[0, -kept:-1]
        return F.cross_entropy(logits.float(), input_ids[first:], reduction="none")

    @torch.no_grad()
    def generate(
        self,
        prompts: Tensor,
        mask: Tensor,
        settings: GenerationConfig,
        synced: bool,
        shared: int,
        images: Mapping[str, Tensor] | None = None,
        decode: Callable[..., Tensor] | None = None,
    ) -> Tensor:
        """Return the tokens generated after `prompts`, whose first `shared` tokens are the same and are computed once.

        Any padding comes right after that prefix. `synced` keeps the ranks of a sharded model in step. `decode`
        takes the place of transformers' own decoding loop.
        """
        with self.own_attention(), self._autocast():
            inputs: dict[str, Any] = {"attention_mask": mask} | self._for_tower(images)
            if shared:
                outputs = self._backbone[0](prompts[:1, :shared], use_cache=True)
                [cache] = (value for value in outputs.values() if isinstance(value, Cache))
                cache.batch_repeat_interleave(len(prompts))
                inputs |= cache_argument(cache)
            # transformers would fill each setting that is left unset from the base's generation config.
            inherited, self.model.generation_config = self.model.generation_config, settings
            try:
                inputs |= {"generation_config": settings, "synced_gpus": synced, "custom_generate": decode}
                output = self.model.generate(prompts, **inputs)
            finally:
                self.model.generation_config = inherited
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

    def _autocast(self) -> AbstractContextManager[object]:
        """The weights are bf16 already, so autocast only serves models that mix an fp32 buffer into activations."""
        return autocast(self.model.device, self.bf16 and not self.in_fp32.active)


def set_attention(model: PreTrainedModel, name: str) -> None:
    """Give the language model a registered attention function. A wrapper's towers keep theirs."""
    backbone: Any = ModelTraits(model).backbone
    if can_replace_attention(backbone) and attention_implementation(backbone) != name:
        (backbone if Architecture(model.config).is_wrapper else model).set_attn_implementation(name)


def _from_logits(logits: Tensor, targets: Targets, reduction: Reduction) -> tuple[Tensor, Tensor | None]:
    losses = F.cross_entropy(logits, targets.tokens, reduction="none")
    if not torch.is_grad_enabled():
        return losses, logits.argmax(dim=-1) == targets.tokens
    if reduction == "weighted_sum" and targets.weights is not None:
        losses = losses * targets.weights
    return (losses if reduction == "none" else losses.sum()), None
