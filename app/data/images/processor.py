"""This module runs a model's own processor, which says what tokens and tensors an image becomes."""

import json
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from app.data.images.decoding import content_digest, decode_image
from app.data.images.image import ImageRef, PlacedImage
from app.data.images.options import require_known, set_by_each_call, with_options, write_image_options
from app.data.record import BadRecord
from app.data.sample import Sample
from app.extras import require_extra
from app.messages import UserError, first_line, warn

__all__ = ["Expansion", "ImageProcessor", "write_image_options"]

_LOADING = threading.Lock()
_TRIAL_SIZE = (64, 64)


@dataclass(frozen=True)
class Expansion:
    """The processor puts `text` in place of the template's placeholder. The other fields are as in `ImageRef`."""

    text: str
    tokens: int
    values: int
    grid: tuple[int, ...]


class ImageProcessor:
    """The stock processor is loaded when it is first needed, in each process. Several threads may use it at once."""

    def __init__(
        self,
        location: str,
        token_id: int,
        options: Mapping[str, Any] | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        self.token_id = token_id
        """The tower's embeddings replace the tokens with this id, which is the `image_token_id` of the config."""
        self.location = location
        self.options = dict(options or {})
        self.options_digest = content_digest(json.dumps(options, sort_keys=True).encode()) if options else ""
        self._revision = revision
        self._trust_remote_code = trust_remote_code
        self._loaded: Any = None
        self._call_options: dict[str, Any] = {}
        self._by_size: dict[tuple[int, int], Expansion] = {}
        self._distinct: dict[Expansion, Expansion] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageProcessor, (self.location, self.token_id, self.options, self._revision, self._trust_remote_code)

    @property
    def _stock(self) -> Any:
        with _LOADING:
            if self._loaded is None:
                self._loaded = self._load()
        return self._loaded

    def _load(self) -> Any:
        require_extra("torchvision", "vision", "Data with images")
        hub = {"revision": self._revision} if self._revision else {}
        try:
            from transformers import AutoProcessor

            stock = AutoProcessor.from_pretrained(self.location, trust_remote_code=self._trust_remote_code, **hub)
        except Exception as error:  # a missing file, package or special token each fails in its own way
            problem = " ".join(str(error).split())[:400]
            raise UserError(
                f"The records have images, and {self.location}'s processor does not load: {problem}"
            ) from None
        if getattr(stock, "image_processor", None) is None or not isinstance(getattr(stock, "image_token", None), str):
            raise UserError(
                f"The records have images, and {self.location} has no processor that expands an image's placeholder. "
                "If it is a folder, copy the base's processor_config.json and preprocessor_config.json into it."
            )
        if stock.tokenizer.pad_token is None:
            stock.tokenizer.pad_token = stock.tokenizer.eos_token
        require_known(self.options, stock.image_processor)
        self._call_options = {name: self.options[name] for name in set_by_each_call(self.options, stock)}
        try:
            if self.options:
                kind = type(stock.image_processor)
                saved, _ = kind.get_image_processor_dict(self.location, **hub)
                stock.image_processor = kind.from_dict(with_options(saved, self.options))
            self._run(stock, [stock.image_token], [[Image.new("RGB", _TRIAL_SIZE)]])
        except Exception as error:
            cause = "with dataset.image_options" if self.options else "on a plain image"
            raise UserError(f"{self.location}'s processor fails {cause}: {' '.join(str(error).split()):.400}") from None
        return stock

    def _run(self, stock: Any, texts: list[str], images: list[list[Image.Image]], **more: Any) -> dict[str, Any]:
        # Every call pads alike, since a tokenizer cannot change that setting while another thread is using it.
        settings = {"padding": True, "return_tensors": "pt", **self._call_options, **more}
        return dict(stock(text=texts, images=images, **settings))

    @property
    def chat_template(self) -> str | dict[str, str] | None:
        return self._stock.chat_template

    @property
    def placeholder(self) -> str:
        """Return the token that the chat template writes for an image. It need not be the one with `token_id`."""
        return self._stock.image_token

    @property
    def frame(self) -> tuple[str, str]:
        """Return the markers that the chat template, rather than the processor, puts around an image, if it has any."""
        return getattr(self._stock, "vision_start_token", ""), getattr(self._stock, "vision_end_token", "")

    @property
    def media_tokens(self) -> dict[str, int]:
        """Return the tokens that stand for an image, a video or a sound. A record's text must never become one."""
        tokenizer = self._stock.tokenizer
        named = (getattr(self._stock, f"{medium}_token", None) for medium in ("image", "video", "audio"))
        tokens = {tokenizer.convert_ids_to_tokens(self.token_id), *named} & tokenizer.get_added_vocab().keys()
        return {token: tokenizer.convert_tokens_to_ids(token) for token in tokens}

    @property
    def adds_opening(self) -> bool:
        """Tell whether the processor puts the tokenizer's BOS before a chat whose template writes none."""
        blank = [[Image.new("RGB", _TRIAL_SIZE)]]
        first = self._run(self._stock, [f"a{self.placeholder}"], blank)["input_ids"][0, 0]
        return int(first) == self._stock.tokenizer.bos_token_id

    @property
    def settings(self) -> str:
        """Return all that decides an image's tokens, for the token store's key."""
        return json.dumps([self._stock.to_dict(), self.options, self.token_id], sort_keys=True, default=str)

    def warn_of_unsaved_options(self) -> None:
        for name in set_by_each_call(self.options, self._stock):
            warn(
                f"{type(self._stock).__name__} sets {name} whenever it is called, whatever its files say. The run uses "
                f"dataset.image_options.{name}; to use the export in the same way, pass {name}={self.options[name]!r} "
                "to its processor."
            )

    def expansion(self, width: int, height: int) -> Expansion:
        """Return what any image of this size becomes. The processor sees a blank one, once for each size."""
        if (width, height) not in self._by_size:
            measured = self._measure(width, height)
            self._by_size[width, height] = self._distinct.setdefault(measured, measured)  # many sizes share a text
        return self._by_size[width, height]

    def _measure(self, width: int, height: int) -> Expansion:
        stock = self._stock
        blank = Image.new("RGB", (width, height))
        try:
            output = self._run(stock, [stock.image_token], [[blank]], return_text_replacement_offsets=True)
        except Exception as error:
            raise BadRecord(f"the model's processor refuses {width}x{height} pixels: {first_line(error)}") from None
        if not any(output.get("text_replacement_offsets", ())) or "pixel_values" not in output:
            raise UserError(f"{type(stock).__name__} does not say what an image becomes, so its images cannot be read.")
        [[replaced]] = output["text_replacement_offsets"]
        if not (tokens := int((output["input_ids"] == self.token_id).sum())):
            raise BadRecord(f"the model's processor gives no tokens for {width}x{height} pixels")
        grid = output["image_grid_thw"].flatten().tolist() if "image_grid_thw" in output else ()
        return Expansion(replaced["replacement"], tokens, output["pixel_values"].numel(), tuple(grid))

    def pixels(self, ref: ImageRef) -> dict[str, Tensor]:
        """Decode an image, and return the processor's tensors for it alone."""
        return _image_tensors(self._run(self._stock, [self.placeholder], [[decode_image(ref)]]))

    def generation_inputs(self, input_ids: Tensor, images: Sequence[Sequence[ImageRef]]) -> dict[str, Tensor]:
        """Return what `generate` needs beside a padded batch of expanded prompts, each of which has an image."""
        texts = [self.placeholder * len(own) for own in images]
        output = self._run(self._stock, texts, [[decode_image(ref) for ref in own] for own in images])
        inputs = _image_tensors(output)
        for key in filter(_is_type_ids, output):
            inputs[key] = torch.zeros_like(input_ids)
            for kind in output[key].unique().tolist():
                marked = output["input_ids"][output[key] == kind].to(input_ids.device)
                inputs[key][torch.isin(input_ids, marked)] = kind
        return inputs

    def example(self, ref: ImageRef, before: str, after: str) -> tuple[Sample, dict[str, Tensor]]:
        """Return a text around one image as a sample that trains `after`, and as the stock processor's output."""
        opening, closing = self.frame
        output = self._run(self._stock, [before + opening + self.placeholder + closing + after], [[decode_image(ref)]])
        output.pop("attention_mask", None)
        ids = output["input_ids"][0].numpy().astype(np.int32)
        context = before + opening + self.expansion(ref.width, ref.height).text + closing
        encoded = self._stock.tokenizer(
            context + after, add_special_tokens=False, padding=True, return_offsets_mapping=True
        )
        trained = sum(start >= len(context) for start, _ in encoded["offset_mapping"])
        first, last = np.flatnonzero(ids == self.token_id)[[0, -1]].tolist()
        supervised = np.arange(len(ids)) >= len(ids) - trained
        return Sample(ids, supervised, images=(PlacedImage(ref, first, last + 1),)), output

    def write_options(self, folder: Path) -> None:
        write_image_options(folder, self.options)


def _is_type_ids(key: str) -> bool:
    return key.endswith("token_type_ids")


def _image_tensors(output: Mapping[str, Any]) -> dict[str, Tensor]:
    per_token = {"input_ids", "attention_mask", *filter(_is_type_ids, output)}
    return {key: value for key, value in output.items() if key not in per_token}
