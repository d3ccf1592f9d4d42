"""Find where a sample's images lie among its tokens."""

from dataclasses import replace

import numpy as np

from app.data.images.image import PlacedImage
from app.data.images.reader import ChatImages
from app.data.sample import Draft
from app.data.tokenize.encoder import Encoded


def with_placed_images(draft: Draft, prompt: Encoded, images: ChatImages) -> Draft:
    """Return the draft with the images that its last `prompt` holds. No token that stands for one is supervised."""
    starts, ends = np.array(prompt.spans).T
    supervised = draft.sample.supervised.copy()
    opening, closing = images.frame
    placed, expansions = [], []
    right = 0
    for ref, expansion in zip(images.refs, images.expansions, strict=True):
        if (left := prompt.text.find(expansion, right)) < 0:
            break  # the other images come after this sample's last answer
        right = left + len(expansion)
        left -= len(opening) if prompt.text.endswith(opening, 0, left) else 0
        right += len(closing) if prompt.text.startswith(closing, right) else 0
        first, last = np.flatnonzero((starts < right) & (ends > left))[[0, -1]].tolist()
        placeholders = first + np.flatnonzero(draft.sample.input_ids[first : last + 1] == images.token_id)
        supervised[first : last + 1] = False
        placed.append(PlacedImage(ref, int(placeholders[0]), int(placeholders[-1]) + 1))
        expansions.append((first, last + 1))
    sample = replace(draft.sample, supervised=supervised, images=tuple(placed))
    return replace(draft, sample=sample, expansions=tuple(expansions))
