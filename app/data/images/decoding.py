"""This module checks an image's bytes, and decodes them to upright RGB pixels."""

import hashlib
import io
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from app.data.images.image import ImageRef
from app.data.record import BadRecord
from app.messages import UserError, first_line

MAX_PIXELS = 2**26
MAX_BYTES = 2**26
TOO_MANY_BYTES = f"it is over the limit of {MAX_BYTES // 2**20} MiB. Save a smaller copy"
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_SIDEWAYS = (5, 6, 7, 8)  # these EXIF orientations swap width and height


class Header(NamedTuple):
    """The size is that of the upright image."""

    width: int
    height: int
    has_more_frames: bool


def content_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def inspect_image(content: bytes) -> Header:
    """Return the image's header. Refuse an image that is too large or cut short, decoding as little as that takes."""
    if len(content) > MAX_BYTES:
        raise BadRecord(TOO_MANY_BYTES)
    try:
        with warnings.catch_warnings(action="ignore"):  # Pillow warns of sizes that are refused here
            return _header(content)
    except BadRecord:
        raise
    except Image.DecompressionBombError:
        raise BadRecord(f"it is far over the limit of {MAX_PIXELS:,} pixels. Save a smaller copy") from None
    except UnidentifiedImageError:
        raise BadRecord(_unidentified(content)) from None
    except Exception as error:  # Pillow's readers fail in many ways on damaged input
        raise BadRecord(f"it is damaged or cut short: {first_line(error)}") from None


def _header(content: bytes) -> Header:
    image = _opened(content)
    width, height = image.size
    if width * height > MAX_PIXELS:
        raise BadRecord(f"it has {width}x{height} pixels, over the limit of {MAX_PIXELS:,}. Save a smaller copy")
    if image.mode == "F":
        raise BadRecord("its pixels are floating-point numbers, whose range is unknown. Save it with 8 or 16 bits")
    # A camera's MPO file is a JPEG whose further frames are previews or depth maps.
    has_more_frames = image.format != "MPO" and getattr(_opened(content), "is_animated", False)
    if image.format == "PNG" and b"eXIf" not in content and b"Raw profile type exif" not in content:
        exif = Image.Image.getexif(image)  # a PNG's own method would decode it, to look for EXIF after the pixels
        image.verify()
    elif image.format in ("JPEG", "MPO"):
        exif = image.getexif()
        image.draft(None, (1, 1))  # decodes at an eighth of the size
        image.load()
    elif image.format == "WEBP":  # opening it has checked that it is whole
        exif = image.getexif()
    else:
        return Header(*_upright_rgb(image).size, has_more_frames)
    if exif.get(ExifTags.Base.Orientation) in _SIDEWAYS:
        width, height = height, width
    return Header(width, height, has_more_frames)


def _unidentified(content: bytes) -> str:
    if not content:
        return "it is empty"
    if content.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository"
    return f"it is damaged, or none of {', '.join(_FORMATS)}. Save it in one of those formats"


def decode_image(ref: ImageRef) -> Image.Image:
    """Return the image in RGB, turned as its EXIF data says, with any transparency composited on white."""
    fix = "Restore it to resume the run. A new run prepares the data again."
    try:
        with Path(ref.location).open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"The image {ref.location} can no longer be read: {error.strerror}. {fix}") from None
    if content_digest(content) != ref.digest:
        raise UserError(f"The image {ref.location} has changed since the data was prepared. {fix}")
    try:
        return _upright_rgb(_opened(content))
    except Exception as error:
        raise UserError(f"The image {ref.location} cannot be decoded: {first_line(error)}. Replace it.") from None


def _opened(content: bytes) -> Image.Image:
    Image.init()
    return Image.open(io.BytesIO(content), formats=[name for name in _FORMATS if name in Image.OPEN])


def _upright_rgb(image: Image.Image) -> Image.Image:
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16-bit greys at 255, which leaves them all white
        levels = np.asarray(image)
        grey = (levels.clip(0, 65535) >> 8).astype(np.uint8)
        grey[levels == image.info.get("transparency", -1)] = 255
        image = Image.fromarray(grey)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
