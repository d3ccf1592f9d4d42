"""This module runs the vision tower on a micro-batch's images, and hands their embeddings to the language model.

The wrapper's own forward pass embeds the text, with whatever else its family derives from the token ids. A hook on the
language model then puts the images' embeddings in place of the placeholders'.
"""

import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from app.batching.attention_plan import Exchange
from app.batching.images import ImagePlan, ImageRules
from app.batching.packing import in_order
from app.batching.prefix_tree import Ints
from app.data.sample import Sample
from app.model.mixers.context import AllToAll
from app.model.traits import Architecture, ModelTraits

VALUES_IN_A_CALL = 2**23
"""Images of one shape go through the tower together, up to this many pixel values."""


def image_rules(model: PreTrainedModel, token_id: int) -> ImageRules:
    """Return the rules by which samples with images are laid out. The model may be on the meta device."""
    wrapper = model.base_model

    def positions(sample: Sample) -> Ints:
        ids = torch.from_numpy(sample.input_ids.astype(np.int64))[None]
        grids = torch.tensor([image.ref.grid for image in sample.images])
        found, _ = wrapper.get_rope_index(ids, mm_token_type_ids=(ids == token_id).int(), image_grid_thw=grids)
        return found[:, 0].numpy()

    attention = Architecture(model.config).image_attention
    return ImageRules(token_id, attention, positions if hasattr(wrapper, "get_rope_index") else None)


class ImageEmbedder:
    def __init__(self, model: PreTrainedModel, all_to_all: AllToAll | None) -> None:
        self.wrapper = model.base_model
        self._traits = ModelTraits(model)
        self._backbone = self._traits.backbone
        self._patch_embedding = self._traits.patch_embedding
        self._deepstack_layers = self._traits.deepstack_layers
        self._trains_tower = (tower := self._traits.tower_sizes) is not None and tower.trains
        self._all_to_all = all_to_all

    def in_tower_type(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        weight = self._patch_embedding.weight
        return {
            name: value.to(weight.device, weight.dtype if value.is_floating_point() else None)
            for name, value in inputs.items()
        }

    @contextmanager
    def embedding(self, plan: ImagePlan | None, recompute: bool) -> Iterator[None]:
        """Encode the rank's images. Inside this context, the wrapper's language model gets their embeddings."""
        own = [] if plan is None else [self._encoded(inputs, recompute) for inputs in _in_batches(plan)]
        place = functools.partial(self._place, plan, own)
        with self._backbone.register_forward_pre_hook(place, with_kwargs=True):
            yield

    def _encoded(self, images: Sequence[Mapping[str, Tensor]], recompute: bool) -> Tensor:
        """Return a row for each of these images' placeholders: its embedding, and then any of DeepStack's."""
        wanted = inspect.signature(self.wrapper.get_image_features).parameters.keys() & images[0].keys()
        inputs = self.in_tower_type({name: torch.cat([image[name] for image in images]) for name in wanted})

        def encode() -> Tensor:
            found = self.wrapper.get_image_features(**inputs, return_dict=True)
            deeper = found.deepstack_features if self._deepstack_layers else []
            return torch.cat([_rows(features) for features in (found.pooler_output, *deeper)], dim=1)

        for part in self._traits.vision_parts.values():
            if part.training:  # an image that several samples share can have only one result, so there is no dropout
                part.eval()
        if recompute and self._trains_tower and torch.is_grad_enabled():
            return checkpoint(encode, use_reentrant=False)
        return encode()

    def _place(
        self, plan: ImagePlan | None, own: list[Tensor], _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        text = kwargs["inputs_embeds"]
        # Through this zero, every rank's loss depends on each trained vision parameter, with or without an image. All
        # ranks then reduce the same gradients, and make the same collectives in the backward pass.
        trained = [p for p in self._traits.vision_parameters if p.requires_grad and torch.is_grad_enabled()]
        zero = torch.cat([p.flatten()[:0] for p in trained]).sum().to(text.dtype) if trained else None
        if plan is None:
            return args, kwargs if zero is None else kwargs | {"inputs_embeds": text + zero}

        width = text.shape[-1]
        rows = torch.cat(own).to(text.dtype) if own else text.new_zeros(1, width * (1 + self._deepstack_layers))
        if own and len(rows) != (tokens := sum(ref.tokens for ref in plan.encoded)):
            raise ValueError(f"The tower gives {len(rows)} embeddings for {tokens} placeholders.")
        rows = (rows if zero is None else rows + zero).index_select(0, plan.exchange.send_index)
        if len(plan.exchange.send_counts) > 1:
            rows = _Exchanged.apply(rows, plan.exchange, self._all_to_all)
        embeddings, *deeper = rows.index_select(0, plan.sources).split(width, dim=1)

        changes: dict[str, Any] = {
            "inputs_embeds": text.flatten(0, 1).index_copy(0, plan.places, embeddings).view_as(text)
        }
        if plan.positions is not None:
            changes["position_ids"] = plan.positions
        if deeper:
            is_image = text.new_zeros(text.shape[:2].numel(), dtype=torch.bool).index_fill_(0, plan.places, True)
            changes |= {"visual_pos_masks": is_image.view(text.shape[:2]), "deepstack_visual_embeds": deeper}
        return args, kwargs | changes


def _in_batches(plan: ImagePlan) -> Iterator[Sequence[Mapping[str, Tensor]]]:
    """Yield runs of images that one call of the tower can take."""
    start = 0
    for end, image in enumerate(plan.pixels, start=1):
        # Pixtral, which takes `image_sizes`, would join the images into one sequence under a dense mask.
        is_alike = end < len(plan.pixels) and _shapes(plan.pixels[end]) == _shapes(image) and "image_sizes" not in image
        if not is_alike:
            for run in in_order((ref.values for ref in plan.encoded[start:end]), VALUES_IN_A_CALL):
                yield [plan.pixels[start + at] for at in run]
            start = end


def _shapes(image: Mapping[str, Tensor]) -> list[torch.Size]:
    return [tensor.shape for tensor in image.values()]


def _rows(features: Tensor | Sequence[Tensor]) -> Tensor:
    """A family returns the features of several images as one tensor, or as one for each image."""
    parts = [features] if isinstance(features, Tensor) else features
    return torch.cat([part.flatten(0, -2) for part in parts])


class _Exchanged(torch.autograd.Function):
    """The CP ranks exchange embeddings, and the backward pass returns each gradient to the rank that sent its row."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, exchange: Exchange, all_to_all: AllToAll) -> Tensor:
        ctx.exchange = exchange
        ctx.all_to_all = all_to_all
        return all_to_all(rows, exchange.send_counts, exchange.receive_counts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.all_to_all(gradient.contiguous(), ctx.exchange.receive_counts, ctx.exchange.send_counts), None, None
