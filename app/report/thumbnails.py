"""This module describes a record's images for the preview and the report, and makes small copies for their pages."""

import base64
import functools
import io
from collections.abc import Iterable
from typing import TypedDict

from app.data.images.decoding import decode_image
from app.data.images.image import ImageRef
from app.messages import UserError

_LONGEST_EDGE = 240
_MOST_PICTURES = 8


class Thumbnail(TypedDict):
    caption: str
    jpeg: str
    """The picture is in base 64. It is empty if only the caption is shown."""


def caption(ref: ImageRef) -> str:
    return f"{ref.width}x{ref.height} pixels, {ref.tokens:,} tokens"


def thumbnails(refs: Iterable[ImageRef]) -> list[Thumbnail]:
    """Return a caption for each of a record's images, and a picture for the first few."""
    return [
        Thumbnail(caption=caption(ref), jpeg=_jpeg(ref) if at < _MOST_PICTURES else "") for at, ref in enumerate(refs)
    ]


@functools.lru_cache(maxsize=256)
def _jpeg(ref: ImageRef) -> str:
    try:
        image = decode_image(ref)
    except UserError:  # a page is not worth failing a run for, and the next pass over the image reports it
        return ""
    image.thumbnail((_LONGEST_EDGE, _LONGEST_EDGE))
    saved = io.BytesIO()
    image.save(saved, "JPEG", quality=80, comment=b"")
    return base64.b64encode(saved.getvalue()).decode()
