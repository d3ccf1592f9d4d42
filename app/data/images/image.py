"""A sample refers to its images, and never holds their pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class ImageRef:
    """A reference says where an image is, and what the model's processor makes of it."""

    digest: str
    """This hexadecimal digest covers the image's bytes. Equal digests mean equal inputs to the tower."""
    location: str
    width: int
    height: int
    tokens: int
    """The tower gives this many embeddings, one for each of the model's placeholder tokens."""
    values: int
    """The processor's `pixel_values` has this many elements, which measures the tower's work."""
    grid: tuple[int, ...] = ()
    """This is the processor's `image_grid_thw`, if it has one. M-RoPE takes the positions from it."""
    options: str = ""
    """This digest of `dataset.image_options` is empty if there are none."""


@dataclass(frozen=True)
class PlacedImage:
    """The image's placeholders lie from `start` to `end` in its sample. Row breaks or tags may lie between them."""

    ref: ImageRef
    start: int
    end: int


def text_with_marks(
    tokenizer: "PreTrainedTokenizerBase",
    ids: Sequence[int] | NDArray[np.int32],
    images: Sequence[PlacedImage],
    start: int = 0,
    end: int | None = None,
) -> str:
    """Decode `ids[start:end]` for people to read, with one short mark in place of each image's placeholders."""

    def decoded(first: int, last: int) -> str:
        return tokenizer.decode([int(token) for token in ids[first:last]], clean_up_tokenization_spaces=False)

    text = ""
    end = len(ids) if end is None else min(end, len(ids))
    for image in images:
        if start < image.end and image.start < end:
            text += f"{decoded(start, image.start)}[image {image.ref.width}x{image.ref.height}]"
            start = image.end
    return text + decoded(start, end)
