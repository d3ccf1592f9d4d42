"""This module turns the images that a conversation names into references, with the text that stands for each."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from app.config import DatasetConfig
from app.data.images.files import ImageFinder, describe_image
from app.data.images.image import ImageRef
from app.data.images.processor import ImageProcessor
from app.data.issues import DataIssue, Issues
from app.data.record import BadRecord, ImageSource, NeedsSetting


class NoProcessor(Enum):
    """Each member is a reason why a run has no image processor."""

    TEXT_MODEL = "the model reads no images"
    TEXT_DATA = "no image was found before the run"

    def refusal(self) -> Exception:
        if self is NoProcessor.TEXT_MODEL:
            return BadRecord(
                "the record has an image, and the model reads none. Choose an image-text model, or remove the images "
                "in a dataset.transform"
            )
        return NeedsSetting(
            "the record has an image, and the run began without the vision tower, since its first records had none. "
            "Start a new run with dataset.image_dir set to where the images' paths start, or to . if they have none"
        )


@dataclass(frozen=True)
class ChatImages:
    """A conversation's images are listed in its order. Each one's expansion replaces the template's `placeholder`."""

    refs: tuple[ImageRef, ...]
    expansions: tuple[str, ...]
    placeholder: str
    frame: tuple[str, str]
    token_id: int


class ImageReader:
    """A reader serves the records of one source, whose files are `names`."""

    def __init__(self, processor: ImageProcessor, config: DatasetConfig, names: Sequence[str]) -> None:
        self.processor = processor
        self.finder = ImageFinder(config, names)

    def read(self, sources: Sequence[ImageSource], file: int, issues: Issues) -> ChatImages:
        processor = self.processor
        refs, texts = [], []
        for source in sources:
            path, digest, (width, height, has_more_frames) = self.finder.find(source, file)
            try:
                own = processor.expansion(width, height)
            except BadRecord as error:
                raise BadRecord(f"{describe_image(source)}: {error}") from None
            issues[DataIssue.FIRST_FRAME] += has_more_frames
            refs.append(
                ImageRef(digest, path, width, height, own.tokens, own.values, own.grid, processor.options_digest)
            )
            texts.append(own.text)
        return ChatImages(tuple(refs), tuple(texts), processor.placeholder, processor.frame, processor.token_id)
